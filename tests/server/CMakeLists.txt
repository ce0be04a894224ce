find_package(CURL REQUIRED)
qwick_test(server qwick_server CURL::libcurl)
