qwick_library(engine qwick_cache qwick_model qwick_text)
