include(${PROJECT_SOURCE_DIR}/cmake/codebooks.cmake)
qwick_write_codebooks(${PROJECT_BINARY_DIR}/generated)

qwick_library(quant qwick_base)
target_include_directories(qwick_quant PUBLIC ${PROJECT_BINARY_DIR}/generated)
# Loading spends its time here, and -O2 leaves the decoders' loops rolled.
set_source_files_properties(run_band.cc PROPERTIES COMPILE_OPTIONS -fpeel-loops)
