# One library, and one test program, for each folder of src/.

function(qwick_add_folders root)
  foreach(folder IN LISTS ARGN)
    if(EXISTS ${PROJECT_SOURCE_DIR}/${root}/${folder}/CMakeLists.txt)
      add_subdirectory(${root}/${folder})
    endif()
  endforeach()
endfunction()

# Makes qwick_NAME from the sources in this folder; the other arguments are what it links.
function(qwick_library name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  add_library(qwick_${name} STATIC ${sources})
  target_include_directories(qwick_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(qwick_${name} PUBLIC ${ARGN})
endfunction()

# Makes NAME_test from this folder's *_test.cc; the other arguments are what it links.
function(qwick_test name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name}_test PRIVATE -O1)
  target_link_libraries(${name}_test PRIVATE GTest::gtest_main GTest::gmock ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
