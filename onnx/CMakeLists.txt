# A target of its own, since it needs the headers that protoc writes.
add_library(backflow_onnx OBJECT
  net_files.cc
  import/classical.cc
  import/control.cc
  import/element_types.cc
  import/import.cc
  import/linear_attention.cc
  import/model_edits.cc
  import/node_order.cc
  import/provenance.cc
  import/reader.cc
  import/scopes.cc
  import/sigmoids.cc
  import/write_back.cc
)
add_dependencies(backflow_onnx backflow_proto)
target_compile_options(backflow_onnx PRIVATE ${BACKFLOW_RUNS_ONCE})
target_include_directories(backflow_onnx PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include
                                                 ${PROJECT_BINARY_DIR})
target_link_libraries(backflow_onnx PRIVATE fmt::fmt protobuf::libprotobuf)

target_sources(backflow PRIVATE $<TARGET_OBJECTS:backflow_onnx>)

add_subdirectory(export)
