find_package(hwy 1.3 REQUIRED)
qwick_library(cpu qwick_quant)
target_link_libraries(qwick_cpu PRIVATE hwy::hwy)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(highway_targets NEON_WITHOUT_AES)
else()
  set(highway_targets AVX3_ZEN4 AVX3 AVX2)
endif()

# kernels/ is compiled once for each instruction set, into a namespace of its own. Highway's pragmas enable the
# instructions, and no compiler flag does, so that inline functions shared with other code run on any CPU.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc)
foreach(target IN LISTS highway_targets)
  string(TOLOWER qwick_cpu_${target} kernels)
  add_library(${kernels} OBJECT ${kernel_sources})
  target_compile_definitions(${kernels} PRIVATE HWY_COMPILE_ONLY_STATIC HWY_BASELINE_TARGETS=HWY_${target})
  target_link_libraries(${kernels} PRIVATE qwick_quant hwy::hwy)
  target_sources(qwick_cpu PRIVATE $<TARGET_OBJECTS:${kernels}>)
endforeach()
