qwick_test(cli qwick_backend)
target_sources(cli_test PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/bench_limits.cc ${PROJECT_SOURCE_DIR}/src/cli/bench_rows.cc)
