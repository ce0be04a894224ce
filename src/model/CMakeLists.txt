qwick_library(model qwick_backend)
