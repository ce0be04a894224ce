qwick_library(quant qwick_base)
