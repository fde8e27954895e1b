find_package(GTest REQUIRED)

# One program for each folder under tests/. Tests are not timed, so they are built for a quick compile.
function(backflow_test name)
  add_executable(${name}_test ${ARGN})
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE backflow_internal GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

backflow_test(runtime runtime/runtime_test.cc)

add_library(test_nets OBJECT support/nets.cc)
target_compile_options(test_nets PRIVATE -O0)
target_link_libraries(test_nets PRIVATE backflow_internal GTest::gtest)
backflow_test(ops ops/primitives_test.cc $<TARGET_OBJECTS:test_nets>)
backflow_test(nn nn/layers_test.cc nn/training_test.cc $<TARGET_OBJECTS:test_nets>)
backflow_test(caffe2_operators caffe2/operators_test.cc $<TARGET_OBJECTS:test_nets>)
backflow_test(gradient gradient/control_test.cc gradient/names_test.cc gradient/property_test.cc
              gradient/random_nets.cc $<TARGET_OBJECTS:test_nets>)

add_library(test_scratch OBJECT support/scratch.cc)
target_compile_options(test_scratch PRIVATE -O0)
target_link_libraries(test_scratch PRIVATE backflow_internal)
backflow_test(proto proto/netdef_test.cc $<TARGET_OBJECTS:test_scratch>)
backflow_test(data data/data_test.cc $<TARGET_OBJECTS:test_scratch>)
backflow_test(train train/train_test.cc)
backflow_test(cli cli/cli_test.cc $<TARGET_OBJECTS:test_scratch>)
add_dependencies(cli_test backflow_cli nested_net train_model)
target_compile_definitions(cli_test PRIVATE BACKFLOW_BINARY="$<TARGET_FILE:backflow_cli>"
                                            BACKFLOW_EXAMPLES="${PROJECT_SOURCE_DIR}/examples"
                                            BACKFLOW_EXAMPLES_BUILT="$<TARGET_FILE_DIR:nested_net>")
add_test(NAME layering COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/layering.cmake)

backflow_test(kernels kernels/arrays_test.cc kernels/elementwise_test.cc kernels/gemm_test.cc kernels/harness.cc
              kernels/window_test.cc)
find_package(hwy REQUIRED)
target_link_libraries(kernels_test PRIVATE hwy::hwy)
backflow_test(plan plan/passes_test.cc plan/program_test.cc $<TARGET_OBJECTS:test_nets>)
