qwick_test(cache qwick_cache)
