include(${PROJECT_SOURCE_DIR}/cmake/codebooks.cmake)
qwick_write_codebooks(${PROJECT_BINARY_DIR}/generated)

qwick_library(quant qwick_base)
target_include_directories(qwick_quant PUBLIC ${PROJECT_BINARY_DIR}/generated)
