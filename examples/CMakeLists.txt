foreach(example gradient_penalty hessian_vector nested_net train_model)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE backflow::backflow)
endforeach()

# These two fail unless they reach a value that is known from arithmetic.
add_test(NAME gradient_penalty COMMAND gradient_penalty)
add_test(NAME hessian_vector COMMAND hessian_vector)
