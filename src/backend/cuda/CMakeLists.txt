# A module that the program loads when there is a GPU, so that one build serves machines with and without.

set(QWICK_CUDA_ARCHITECTURES "80;90;120" CACHE STRING "Compute capabilities to compile for")

# Before 3.26, CMake knows neither sm_90a nor how to ask nvcc for C++20.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 13 REQUIRED)

set(targets)
foreach(architecture IN LISTS QWICK_CUDA_ARCHITECTURES)
  if(architecture EQUAL 90)
    list(APPEND targets -gencode=arch=compute_90a,code=sm_90a)
  else()
    list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
  endif()
endforeach()
if(80 IN_LIST QWICK_CUDA_ARCHITECTURES)
  list(APPEND targets -gencode=arch=compute_80,code=compute_80)  # the driver compiles this for any other card
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc *.cu)
add_library(qwick_cuda MODULE ${sources})
set_target_properties(qwick_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
# No fast-math: FP8 sums pass through subnormal numbers. Kernels choose a weight format by jump table.
target_compile_options(qwick_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--jump-table-density=80;-Werror=all-warnings;${targets}>")
target_link_libraries(qwick_cuda PRIVATE qwick_checkpoint CUDA::cudart_static)
target_link_options(qwick_cuda PRIVATE -Wl,--no-undefined)
add_dependencies(qwick_backend qwick_cuda)
add_subdirectory(nccl)
