qwick_test(base qwick_base)
