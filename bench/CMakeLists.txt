find_package(CLI11 REQUIRED)
add_executable(decoder_bench decoder_bench.cc)
target_compile_options(decoder_bench PRIVATE -O1)
target_link_libraries(decoder_bench PRIVATE qwick_model CLI11::CLI11)
