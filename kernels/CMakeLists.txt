add_library(backflow_kernels OBJECT
  attention.cc
  attention_decode.cc
  attention_mask.cc
  cells.cc
  conv.cc
  conv_layout.cc
  elementwise.cc
  elementwise_program.cc
  extremes.cc
  factorize.cc
  gemm.cc
  integer_gemm.cc
  loss/cross_entropy.cc
  nhwc/conv.cc
  nhwc/direct.cc
  nhwc/filters.cc
  nhwc/normalize.cc
  nhwc/pool.cc
  nhwc/rows.cc
  nhwc/winograd.cc
  normalize.cc
  optimizers.cc
  pool.cc
  recurrent.cc
  reduce.cc
  rotary.cc
  rows.cc
  schedule.cc
  small_gemm.cc
  softmax.cc
  transpose.cc
  triangular.cc
  variant_cells.cc
)
target_include_directories(backflow_kernels PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(backflow_kernels PRIVATE hwy::hwy)
# Unoptimised SIMD code is too slow even for tests.
target_compile_options(backflow_kernels PRIVATE -O2)
# At -O2, g++ would leave its loops scalar.
set_source_files_properties(factorize.cc PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

target_sources(backflow PRIVATE $<TARGET_OBJECTS:backflow_kernels>)
target_link_libraries(backflow PRIVATE hwy::hwy)
