find_package(TBB REQUIRED)

target_sources(backflow PRIVATE bounds.cc buffer_pool.cc cgroups.cc fail.cc file.cc name_table.cc net.cc no_gradient.cc parallel.cc tape.cc tensor.cc text.cc workspace.cc)
target_sources(backflow PRIVATE file_kinds.cc)
target_link_libraries(backflow PRIVATE TBB::tbb)
