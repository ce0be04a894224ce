add_library(fuzz_parsers STATIC model_files.cc texts.cc)
target_include_directories(fuzz_parsers PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(fuzz_parsers PUBLIC -O0)
target_link_libraries(fuzz_parsers PUBLIC qwick_chat)

add_library(fuzz_routes STATIC requests.cc)
target_link_libraries(fuzz_routes PUBLIC fuzz_parsers qwick_server)

add_executable(fuzz_replay replay.cc)
target_link_libraries(fuzz_replay PRIVATE fuzz_routes)

# These link only in the build of scripts/sanitize.
foreach(harness safetensors gguf jinja tokenizer tool_calls requests)
  add_executable(fuzz_${harness} EXCLUDE_FROM_ALL entry.cc)
  target_compile_definitions(fuzz_${harness} PRIVATE QWICK_HARNESS=${harness})
  target_link_options(fuzz_${harness} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${harness} PRIVATE fuzz_parsers)
endforeach()
target_link_libraries(fuzz_requests PRIVATE fuzz_routes)

if(QWICK_SANITIZE STREQUAL "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  foreach(folder checkpoint text chat server)
    target_compile_options(qwick_${folder} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
