qwick_test(quant qwick_quant)
