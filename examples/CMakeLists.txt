foreach(example nested_net train_model)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE backflow::backflow)
endforeach()
