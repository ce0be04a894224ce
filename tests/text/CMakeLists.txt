qwick_test(text qwick_text)

add_executable(text_probe text_probe.cc)
target_compile_options(text_probe PRIVATE -O1)
target_link_libraries(text_probe PRIVATE qwick_chat)
