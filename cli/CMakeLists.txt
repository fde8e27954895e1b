find_package(CLI11 REQUIRED)

# CLI11 is slow to optimise, and runs once.
add_library(backflow_parser OBJECT parser.cc)
target_compile_options(backflow_parser PRIVATE -O1)
target_compile_definitions(backflow_parser PRIVATE BACKFLOW_VERSION="${PROJECT_VERSION}")
target_link_libraries(backflow_parser PRIVATE backflow_internal CLI11::CLI11)

add_executable(backflow_cli
  bench.cc
  check.cc
  datasets.cc
  drawing.cc
  eval.cc
  export.cc
  feeds.cc
  flags.cc
  grad.cc
  job.cc
  json.cc
  main.cc
  ops.cc
  outline.cc
  profiling.cc
  predict.cc
  progress_display.cc
  readers.cc
  run.cc
  show.cc
  train.cc
)
set_target_properties(backflow_cli PROPERTIES OUTPUT_NAME backflow RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(backflow_cli PRIVATE backflow_internal backflow_parser)
target_precompile_headers(backflow_cli PRIVATE ${BACKFLOW_COMMON_HEADERS})
