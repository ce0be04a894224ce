find_package(hwy 1.3 REQUIRED)
add_executable(media_probe media_probe.cc)
target_compile_options(media_probe PRIVATE -O0)
target_link_libraries(media_probe PRIVATE qwick_media hwy::hwy)

qwick_test(media qwick_media)
