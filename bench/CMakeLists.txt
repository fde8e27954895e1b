find_package(benchmark REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(hwy REQUIRED)

# Benchmarks are built on request: cmake --build --preset release --target kernels_bench
add_executable(kernels_bench EXCLUDE_FROM_ALL kernels_bench.cc)
target_link_libraries(kernels_bench PRIVATE backflow_internal benchmark::benchmark Eigen3::Eigen hwy::hwy)
