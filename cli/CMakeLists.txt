find_package(CLI11 REQUIRED)

# CLI11 is slow to optimise, and runs once.
add_library(backflow_parser OBJECT parser.cc)
target_compile_options(backflow_parser PRIVATE -O1)
target_link_libraries(backflow_parser PRIVATE backflow_internal CLI11::CLI11)

add_executable(backflow_cli
  bench.cc
  check.cc
  eval.cc
  export.cc
  flags.cc
  grad.cc
  launcher.cc
  loading.cc
  main.cc
  mpi.cc
  ops.cc
  outputs.cc
  predict.cc
  progress_display.cc
  readers.cc
  report.cc
  run.cc
  show.cc
  signals.cc
  train.cc
)
set_target_properties(backflow_cli PROPERTIES OUTPUT_NAME backflow RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(backflow_cli PRIVATE backflow_internal backflow_parser nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_precompile_headers(backflow_cli PRIVATE ${BACKFLOW_COMMON_HEADERS})
target_compile_options(backflow_cli PRIVATE ${BACKFLOW_RUNS_ONCE})
backflow_compile_by_folder(backflow_cli)

# Only this module links MPI, and the binary loads it only under mpirun.
option(BACKFLOW_MPI "Train under mpirun, if Open MPI is found" ${PROJECT_IS_TOP_LEVEL})
include(GNUInstallDirs)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE to_libraries)
target_compile_definitions(backflow_cli PRIVATE BACKFLOW_MODULE_DIR="${to_libraries}/backflow")
if(BACKFLOW_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  add_library(backflow_mpi MODULE mpi_module.cc)
  set_target_properties(backflow_mpi PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_include_directories(backflow_mpi PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(backflow_mpi PRIVATE MPI::MPI_CXX)
  add_dependencies(backflow_cli backflow_mpi)
  install(TARGETS backflow_mpi DESTINATION ${CMAKE_INSTALL_LIBDIR}/backflow)
endif()
