target_sources(backflow PRIVATE
  cell_variants.cc
  fixed_point.cc
  primitives.cc
  reduction_kernels.cc
  reference.cc
  regions.cc
  registry.cc
  retired_flags.cc
  type_rules.cc
  updates.cc
  window.cc

  primitives/adjoint.cc
  primitives/bags.cc
  primitives/channels.cc
  primitives/convolution.cc
  primitives/fitting.cc
  primitives/functions.cc
  primitives/indexing.cc
  primitives/layer_norm.cc
  primitives/matrix.cc
  primitives/normalization.cc
  primitives/packing.cc
  primitives/placing.cc
  primitives/pooling.cc
  primitives/random.cc
  primitives/recurrent.cc
  primitives/recurrent_loop.cc
  primitives/recurrent_reference.cc
  primitives/reduction.cc
  primitives/resize.cc
  primitives/searching.cc
  primitives/sequences.cc
  primitives/shape.cc
  primitives/slicing.cc
  primitives/softmax.cc
  primitives/softmax_loss.cc
  primitives/sparse_updates.cc
  primitives/suppression.cc
  primitives/transforms.cc
  primitives/half.cc
  primitives/unary.cc
  primitives/update.cc

  linalg/complete_pivoting.cc
  linalg/factors.cc
  linalg/kernels.cc
  linalg/loops.cc
  linalg/operators.cc
  linalg/reference.cc

  reverse/activity.cc
  reverse/calls.cc
  reverse/pull_back.cc
  reverse/segments.cc
  reverse/sweep.cc

  caffe2/activations.cc
  caffe2/blobs.cc
  caffe2/elementwise.cc
  caffe2/fills.cc
  caffe2/gradients.cc
  caffe2/indexing.cc
  caffe2/layers.cc
  caffe2/layout.cc
  caffe2/learning_rate.cc
  caffe2/losses.cc
  caffe2/matrices.cc
  caffe2/norms.cc
  caffe2/optimizers.cc
  caffe2/pullback.cc
  caffe2/recurrent.cc
  caffe2/recurrent_layers.cc
  caffe2/reductions.cc
  caffe2/segments.cc
  caffe2/shorthand.cc
  caffe2/windows.cc

  onnx/activations.cc
  onnx/attention.cc
  onnx/classical.cc
  onnx/convolutions.cc
  onnx/einsum.cc
  onnx/elementwise.cc
  onnx/fills.cc
  onnx/indexing.cc
  onnx/layout.cc
  onnx/matrices.cc
  onnx/norms.cc
  onnx/pools.cc
  onnx/recurrent.cc
  onnx/quantization.cc
  onnx/reductions.cc
  onnx/sequences.cc
  onnx/resizing.cc
  onnx/sampling.cc
  onnx/shorthand.cc
  onnx/training.cc
  onnx/windows.cc
  onnx/signal.cc

  microsoft/attention.cc
  microsoft/fused.cc
  microsoft/norms.cc
)
target_link_libraries(backflow PRIVATE Eigen3::Eigen)
add_subdirectory(spectral)

target_sources(backflow PRIVATE special/gamma.cc special/normal.cc)
target_link_libraries(backflow PRIVATE Boost::headers)

# Highway includes each of these again for each instruction set. Unoptimised SIMD code is too slow even for tests.
set(vectorized vectorized/activations.cc vectorized/arithmetic.cc vectorized/exponentials.cc vectorized/logic.cc
               vectorized/special.cc vectorized/trigonometry.cc)
target_sources(backflow PRIVATE ${vectorized})
set_source_files_properties(${vectorized} TARGET_DIRECTORY backflow PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O2)

# At -O2, g++ would leave their loops scalar.
set(native native/fourier.cc native/indexed.cc native/lines.cc native/moments.cc native/moves.cc native/windows.cc)
target_sources(backflow PRIVATE ${native})
set_source_files_properties(${native} TARGET_DIRECTORY backflow PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

# After a precompiled header, an unoptimised g++ 12 misreads the intrinsics that Eigen uses.
set_source_files_properties(primitives/matrix.cc TARGET_DIRECTORY backflow PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(linalg/reference.cc TARGET_DIRECTORY backflow PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
