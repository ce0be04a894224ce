qwick_test(chat qwick_chat)
