target_sources(backflow PRIVATE
  bounds.cc
  buffer_pool.cc
  byte_source.cc
  cgroups.cc
  digest.cc
  fail.cc
  file.cc
  file_kinds.cc
  half.cc
  name_table.cc
  net.cc
  no_gradient.cc
  page_heap.cc
  parallel.cc
  provenance.cc
  subnet_blobs.cc
  tape.cc
  tensor.cc
  text.cc
  workspace.cc
)
target_link_libraries(backflow PRIVATE Eigen3::Eigen Iconv::Iconv TBB::tbb ZLIB::ZLIB backflow::utf8proc)
# After a precompiled header, an unoptimised g++ 12 misreads the intrinsics that Eigen uses.
set_source_files_properties(half.cc TARGET_DIRECTORY backflow PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            SKIP_UNITY_BUILD_INCLUSION ON)
