find_package(GTest REQUIRED)

# One program for each folder under tests/. Tests are not timed, so they are built for a quick compile.
function(backflow_test name)
  add_executable(${name}_test ${ARGN})
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE backflow_internal GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

backflow_test(runtime runtime/runtime_test.cc)

add_library(test_scratch OBJECT support/scratch.cc)
target_compile_options(test_scratch PRIVATE -O0)
target_link_libraries(test_scratch PRIVATE backflow_internal)
backflow_test(proto proto/netdef_test.cc $<TARGET_OBJECTS:test_scratch>)
backflow_test(data data/data_test.cc $<TARGET_OBJECTS:test_scratch>)
backflow_test(kernels kernels/arrays_test.cc kernels/elementwise_test.cc kernels/gemm_test.cc kernels/harness.cc
              kernels/window_test.cc)
find_package(hwy REQUIRED)
target_link_libraries(kernels_test PRIVATE hwy::hwy)
