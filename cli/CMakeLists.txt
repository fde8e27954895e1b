find_package(CLI11 REQUIRED)

add_executable(backflow_cli bench.cc check.cc flags.cc grad.cc job.cc json.cc main.cc ops.cc progress_display.cc run.cc train.cc)
set_target_properties(backflow_cli PROPERTIES OUTPUT_NAME backflow RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(backflow_cli PRIVATE BACKFLOW_VERSION="${PROJECT_VERSION}")
target_link_libraries(backflow_cli PRIVATE backflow_internal CLI11::CLI11)
# CLI11 is slow to optimise, and runs once.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O1)
