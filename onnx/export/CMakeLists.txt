target_sources(backflow PRIVATE
  builder.cc
  elementwise_rules.cc
  emitter.cc
  export.cc
  function_rules.cc
  known_sizes.cc
  layer_rules.cc
  layout_rules.cc
  prepare.cc
  recurrent_passes.cc
  recurrent_rules.cc
  reduction_rules.cc
  refusals.cc
  rules.cc
  sequences.cc
  state_rules.cc
  tapes.cc
  window_rules.cc
  wires.cc
)
target_sources(backflow_onnx PRIVATE writer.cc)
