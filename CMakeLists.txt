cmake_minimum_required(VERSION 3.25)
file(STRINGS include/backflow/version.h version REGEX "^#define BACKFLOW_VERSION_[A-Z]+ [0-9]+$")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  # Before project(), which would choose -O3.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "The compiler's flags in a release build")
endif()
project(backflow VERSION ${version} LANGUAGES CXX
        DESCRIPTION "Differentiates and trains nets with branches and loops, on the CPU")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

option(BACKFLOW_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(BACKFLOW_UNITY "Compile each folder as one unit: quicker from scratch, slower after an edit" ON)
option(BACKFLOW_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Tables of operators name only the fields that they need.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<PLATFORM_ID:Linux>:-fno-semantic-interposition>
                    $<$<BOOL:${BACKFLOW_WERROR}>:-Werror>)
# g++ 13 and later take a loop over a part of a temporary span for a dangling reference.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-dangling-reference>)

# Code says where it fuses a multiplication with an addition, so every compiler and processor rounds alike.
add_compile_options(-ffp-contract=off)
# For code that is not worth the time that full optimisation takes.
set(BACKFLOW_RUNS_ONCE $<$<CONFIG:Release>:-O1>)

include(cmake/dependencies.cmake)
include(cmake/unity.cmake)

# As the top project, it wraps this library in the shared one that it installs.
if(PROJECT_IS_TOP_LEVEL)
  add_library(backflow STATIC)
else()
  add_library(backflow)
endif()
add_library(backflow::backflow ALIAS backflow)
target_compile_features(backflow PUBLIC cxx_std_20)
target_include_directories(backflow PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                    PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(backflow PRIVATE fmt::fmt)

# Parsing these is half of the time that a typical file takes to compile.
set(BACKFLOW_COMMON_HEADERS <algorithm> <bitset> <cmath> <deque> <map> <memory> <memory_resource> <optional>
                            <unordered_map> <vector> <backflow/net.h> <backflow/workspace.h> <fmt/format.h>)
target_precompile_headers(backflow PRIVATE ${BACKFLOW_COMMON_HEADERS})

# For the project's own programs, which also reach the headers that are not installed.
add_library(backflow_internal INTERFACE)
target_include_directories(backflow_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(backflow_internal INTERFACE backflow fmt::fmt)

include(cmake/layers.cmake)
foreach(layer IN LISTS BACKFLOW_LAYERS)
  string(REGEX MATCH "[a-z]+" folder "${layer}")
  add_subdirectory(${folder})
endforeach()
foreach(target backflow backflow_onnx backflow_proto)
  backflow_compile_by_folder(${target})
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(cli)
  include(cmake/install.cmake)
else()
  add_subdirectory(cli EXCLUDE_FROM_ALL)
endif()

if(BACKFLOW_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
