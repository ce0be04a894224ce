find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(qwick ${sources})
target_compile_definitions(qwick PRIVATE QWICK_VERSION="${PROJECT_VERSION}")
target_link_libraries(qwick PRIVATE qwick_server CLI11::CLI11 CURL::libcurl)
# Flags are parsed once, and the parser is slow to optimise.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
