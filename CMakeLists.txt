cmake_minimum_required(VERSION 3.22)
project(qwick VERSION 0.1.0 LANGUAGES CXX)

option(QWICK_CUDA "Build the CUDA back end" OFF)
option(QWICK_TESTS "Build the tests and benchmarks" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/folders.cmake)
include(cmake/pinned.cmake)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

# Each folder may use only those before it.
set(QWICK_FOLDERS base quant checkpoint backend model cache text engine chat server cli)
qwick_add_folders(src ${QWICK_FOLDERS})

if(QWICK_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  qwick_add_folders(tests ${QWICK_FOLDERS} parity)
endif()
