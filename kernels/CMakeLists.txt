find_package(hwy REQUIRED)

set(sources conv.cc conv_layout.cc elementwise.cc elementwise_program.cc gemm.cc normalize.cc optimizers.cc pool.cc
            reduce.cc rows.cc softmax.cc transpose.cc)
target_sources(backflow PRIVATE ${sources})
target_link_libraries(backflow PRIVATE hwy::hwy)

# The kernels say where they fuse a multiplication with an addition, so every compiler rounds alike.
set_source_files_properties(${sources} TARGET_DIRECTORY backflow PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
