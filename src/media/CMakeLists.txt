find_package(CURL REQUIRED)
find_package(GIF REQUIRED)
find_package(hwy 1.3 REQUIRED)
find_package(JPEG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PNG REQUIRED)
pkg_check_modules(PICTURES REQUIRED IMPORTED_TARGET libexif libwebp libwebpdemux)
qwick_library(media qwick_base)
target_link_libraries(qwick_media PRIVATE CURL::libcurl GIF::GIF hwy::hwy JPEG::JPEG OpenSSL::Crypto PNG::PNG
                                          PkgConfig::PICTURES)
# Sizes, frame numbers and filter weights are rounded after every operation, as transformers rounds them.
target_compile_options(qwick_media PRIVATE -ffp-contract=off)
