qwick_test(quant qwick_quant)

add_executable(decode_driver decode_driver.cc)
target_link_libraries(decode_driver PRIVATE qwick_quant)
