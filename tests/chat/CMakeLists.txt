qwick_test(chat qwick_chat)

add_executable(grammar_probe grammar_probe.cc)
target_compile_options(grammar_probe PRIVATE -O1)
target_link_libraries(grammar_probe PRIVATE qwick_chat qwick_engine)
