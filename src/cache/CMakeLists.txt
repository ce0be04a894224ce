qwick_library(cache qwick_backend)
