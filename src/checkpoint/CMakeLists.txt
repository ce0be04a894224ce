find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
qwick_library(checkpoint qwick_quant)
target_link_libraries(qwick_checkpoint PRIVATE CURL::libcurl OpenSSL::Crypto)
# RoPE's frequencies are rounded after every operation, as transformers rounds them.
target_compile_options(qwick_checkpoint PRIVATE -ffp-contract=off)
