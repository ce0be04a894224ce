add_executable(parity_driver driver.cc)
target_compile_options(parity_driver PRIVATE -O1)
target_link_libraries(parity_driver PRIVATE qwick_engine backend_reference)
