qwick_library(media qwick_base)
