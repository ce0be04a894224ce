qwick_library(checkpoint qwick_quant)
# RoPE's frequencies are rounded after every operation, as transformers rounds them.
target_compile_options(qwick_checkpoint PRIVATE -ffp-contract=off)
