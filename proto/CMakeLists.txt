foreach(schema netdef onnx)
  set(outputs ${CMAKE_CURRENT_BINARY_DIR}/${schema}.pb.cc ${CMAKE_CURRENT_BINARY_DIR}/${schema}.pb.h)
  # protoc registers a schema under its path, which must not clash with another library's: hence proto/ before it.
  add_custom_command(OUTPUT ${outputs}
                     COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR} --cpp_out=${PROJECT_BINARY_DIR}
                             proto/${schema}.proto
                     DEPENDS ${schema}.proto)
  list(APPEND generated ${outputs})
endforeach()

# A target of its own, so that the rest of the library does not wait for protoc.
add_library(backflow_proto OBJECT ${generated} formats.cc large_fields.cc netdef.cc onnx_tensors.cc)
target_include_directories(backflow_proto PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include
                                                  ${PROJECT_BINARY_DIR})
target_link_libraries(backflow_proto PRIVATE fmt::fmt protobuf::libprotobuf)

target_sources(backflow PRIVATE $<TARGET_OBJECTS:backflow_proto>)
target_link_libraries(backflow PRIVATE protobuf::libprotobuf)
