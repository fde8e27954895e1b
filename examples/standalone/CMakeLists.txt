# A complete project. It uses an installed Backflow or, given -DBACKFLOW_GIT_URL=..., fetches and builds one.
cmake_minimum_required(VERSION 3.25)
project(standalone LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

if(BACKFLOW_GIT_URL)
  set(BACKFLOW_GIT_TAG HEAD CACHE STRING "The commit, tag or branch to fetch")
  include(FetchContent)
  FetchContent_Declare(backflow GIT_REPOSITORY ${BACKFLOW_GIT_URL} GIT_TAG ${BACKFLOW_GIT_TAG})
  FetchContent_MakeAvailable(backflow)
else()
  find_package(backflow REQUIRED)
endif()

add_executable(standalone main.cc)
target_link_libraries(standalone PRIVATE backflow::backflow)
