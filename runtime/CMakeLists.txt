find_package(Iconv REQUIRED)
find_package(TBB REQUIRED)
find_package(ZLIB REQUIRED)
# Debian has no CMake package for utf8proc.
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

target_sources(backflow PRIVATE
  bounds.cc
  buffer_pool.cc
  cgroups.cc
  digest.cc
  fail.cc
  file.cc
  file_kinds.cc
  half.cc
  name_table.cc
  net.cc
  no_gradient.cc
  parallel.cc
  provenance.cc
  subnet_blobs.cc
  tape.cc
  tensor.cc
  text.cc
  workspace.cc
)
target_include_directories(backflow SYSTEM PRIVATE ${UTF8PROC_INCLUDE_DIR})
target_link_libraries(backflow PRIVATE Iconv::Iconv TBB::tbb ZLIB::ZLIB ${UTF8PROC_LIBRARY})
# After a precompiled header, an unoptimised g++ 12 misreads the intrinsics that Eigen uses.
set_source_files_properties(half.cc TARGET_DIRECTORY backflow PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            SKIP_UNITY_BUILD_INCLUSION ON)
