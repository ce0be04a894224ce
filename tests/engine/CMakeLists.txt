qwick_test(engine qwick_engine)
