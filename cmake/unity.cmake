# Compiles the sources of each folder of a target as one unit. Most of the time that a small file takes goes into the
# standard library's headers and templates, so this halves the build, and clang-tidy gains more. The price is that a
# name in an unnamed namespace must be unique in its folder.
function(backflow_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${BACKFLOW_UNITY} UNITY_BUILD_MODE GROUP)
  # g++ takes the included sources for headers, and version 12 sees faults in std::optional and std::string that come and
  # go with its inlining.
  target_compile_options(${target} PRIVATE
                         "$<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage;-Wno-maybe-uninitialized;-Wno-restrict>")
  get_target_property(sources ${target} SOURCES)
  get_target_property(base ${target} SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${base} NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(IS_PREFIX PROJECT_BINARY_DIR ${source} is_generated)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER "${folder}" group)
    if(NOT is_generated)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()
