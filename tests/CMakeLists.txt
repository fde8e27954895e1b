find_package(GTest REQUIRED)

# Tests are not timed, so they are built for a quick compile. They share one precompiled header, and so its flags.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
add_compile_options(-O0)

add_library(test_support STATIC support/modes.cc support/nets.cc support/scratch.cc)
target_link_libraries(test_support PUBLIC backflow_internal GTest::gtest)
target_precompile_headers(test_support PRIVATE ${BACKFLOW_COMMON_HEADERS} <gtest/gtest.h> <random>)

function(reuse_precompiled_header target)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM test_support)
  endif()
endfunction()

# Helpers that several programs use, compiled once.
add_library(test_helpers STATIC export/round_trip.cc gradient/random_nets.cc onnx_ops/rows.cc small/scalar_programs.cc)
target_link_libraries(test_helpers PUBLIC test_support)
reuse_precompiled_header(test_helpers)

# One program for each folder under tests/, from all its tests, so that none can be left out, and the helpers named.
function(backflow_test name)
  file(GLOB tests CONFIGURE_DEPENDS ${name}/*_test.cc)
  list(TRANSFORM ARGN PREPEND ${name}/)
  add_executable(${name}_test ${tests} ${ARGN})
  target_link_libraries(${name}_test PRIVATE test_helpers GTest::gtest_main)
  reuse_precompiled_header(${name}_test)
  backflow_compile_by_folder(${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

backflow_test(runtime)
backflow_test(kernels harness.cc)
target_link_libraries(kernels_test PRIVATE hwy::hwy)
backflow_test(ops factor_table.cc launches.cc spectral_table.cc table.cc)
backflow_test(caffe2)
backflow_test(onnx_ops)
backflow_test(onnx_nn)
backflow_test(nn)
target_compile_definitions(nn_test PRIVATE BACKFLOW_STORED="${CMAKE_CURRENT_SOURCE_DIR}/nn/stored")
backflow_test(recurrent stacks.cc ../kernels/harness.cc)
target_link_libraries(recurrent_test PRIVATE hwy::hwy)
backflow_test(gradient random_checks.cc)
target_compile_definitions(gradient_test PRIVATE BACKFLOW_STORED="${CMAKE_CURRENT_SOURCE_DIR}/gradient/stored")
backflow_test(forward)
backflow_test(linalg)
backflow_test(plan)
target_compile_definitions(plan_test PRIVATE BACKFLOW_DOCS="${PROJECT_SOURCE_DIR}/docs")
backflow_test(attention fused.cc ../kernels/harness.cc)
target_link_libraries(attention_test PRIVATE hwy::hwy)
backflow_test(memory ../kernels/harness.cc)
target_link_libraries(memory_test PRIVATE hwy::hwy)
backflow_test(mapping alone.cc)
target_compile_definitions(mapping_test PRIVATE BACKFLOW_STORED="${CMAKE_CURRENT_SOURCE_DIR}/mapping/stored")
backflow_test(small)
backflow_test(proto)
backflow_test(onnx_import models.cc)
target_include_directories(onnx_import_test PRIVATE ${PROJECT_BINARY_DIR})
target_compile_definitions(onnx_import_test PRIVATE BACKFLOW_STORED="${CMAKE_CURRENT_SOURCE_DIR}/onnx_import/stored")
target_link_libraries(onnx_import_test PRIVATE protobuf::libprotobuf)
backflow_test(export)
backflow_test(recompute)
add_dependencies(recompute_test backflow_cli)
target_compile_definitions(recompute_test PRIVATE BACKFLOW_BINARY="$<TARGET_FILE:backflow_cli>"
                                                  BACKFLOW_STORED="${CMAKE_CURRENT_SOURCE_DIR}/recompute/stored")
backflow_test(data)
backflow_test(arrays)
backflow_test(trace)
target_link_libraries(trace_test PRIVATE Eigen3::Eigen)
# After a precompiled header, an unoptimised g++ 12 misreads the intrinsics that Eigen uses.
target_compile_definitions(trace_test PRIVATE EIGEN_DONT_VECTORIZE)
backflow_test(train ../onnx_import/models.cc)
target_include_directories(train_test PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(train_test PRIVATE protobuf::libprotobuf)
add_dependencies(train_test backflow_cli)
target_compile_definitions(train_test PRIVATE BACKFLOW_BINARY="$<TARGET_FILE:backflow_cli>"
                                              BACKFLOW_TRAIN_TESTS="${CMAKE_CURRENT_SOURCE_DIR}/train"
                                              $<$<TARGET_EXISTS:backflow_mpi>:BACKFLOW_MPIRUN="${MPIEXEC_EXECUTABLE}">)

backflow_test(cli)
add_dependencies(cli_test backflow_cli nested_net train_model)
target_compile_definitions(cli_test PRIVATE BACKFLOW_BINARY="$<TARGET_FILE:backflow_cli>"
                                            BACKFLOW_EXAMPLES="${PROJECT_SOURCE_DIR}/examples"
                                            BACKFLOW_EXAMPLES_BUILT="$<TARGET_FILE_DIR:nested_net>")

backflow_test(rows)
add_dependencies(rows_test backflow_cli)
target_compile_definitions(rows_test PRIVATE BACKFLOW_BINARY="$<TARGET_FILE:backflow_cli>")

# The code in these pages is compiled and run.
set(pages ${PROJECT_SOURCE_DIR}/docs/tutorial.md ${PROJECT_SOURCE_DIR}/docs/api.md
          ${PROJECT_SOURCE_DIR}/docs/arrays.md ${PROJECT_SOURCE_DIR}/docs/linear-algebra.md
          ${PROJECT_SOURCE_DIR}/docs/science.md ${PROJECT_SOURCE_DIR}/docs/transforms.md)
add_custom_command(OUTPUT pages.cc DEPENDS ${pages} pages.cmake VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DOUT=pages.cc "-DPAGES=${pages}" -P ${CMAKE_CURRENT_SOURCE_DIR}/pages.cmake)
add_executable(pages_test pages.cc)
target_link_libraries(pages_test PRIVATE backflow::backflow Eigen3::Eigen)
add_test(NAME pages COMMAND pages_test)

# This fault is the compiler's to report.
file(CONFIGURE OUTPUT bad_leaf.cc CONTENT "#include <backflow/nest.h>\nauto flat = backflow::flatten(std::pair(1, \"a\"));\n")
add_test(NAME bad_leaf COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/include bad_leaf.cc)
set_tests_properties(bad_leaf PROPERTIES PASS_REGULAR_EXPRESSION "unsupported leaf type")

backflow_test(tables)
add_dependencies(tables_test backflow_cli)
target_compile_definitions(tables_test PRIVATE BACKFLOW_BINARY="$<TARGET_FILE:backflow_cli>"
                                               BACKFLOW_STORED="${CMAKE_CURRENT_SOURCE_DIR}/tables/stored"
                                               BACKFLOW_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")

add_library(fuzz_targets STATIC fuzz/exercise.cc fuzz/mutate_net.cc fuzz/mutate_onnx.cc fuzz/seeds.cc fuzz/targets.cc
                                onnx_import/models.cc)
target_include_directories(fuzz_targets PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(fuzz_targets PUBLIC test_helpers protobuf::libprotobuf)
reuse_precompiled_header(fuzz_targets)
backflow_compile_by_folder(fuzz_targets)
backflow_test(fuzz)
target_link_libraries(fuzz_test PRIVATE fuzz_targets)

# Every build compiles the driver, but only clang has libFuzzer to link it with.
option(BACKFLOW_FUZZER "Link the fuzzer" OFF)
add_library(fuzz_driver OBJECT fuzz/driver.cc)
target_link_libraries(fuzz_driver PUBLIC fuzz_targets)
if(BACKFLOW_FUZZER)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_driver)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

add_test(NAME layering COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/layering.cmake)
