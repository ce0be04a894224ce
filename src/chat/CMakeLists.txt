qwick_library(chat qwick_text)
