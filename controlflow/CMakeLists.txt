target_sources(backflow PRIVATE
  aliases.cc
  constructs.cc
  dataflow.cc
  declared_types.cc
  faults.cc
  inline_do.cc
  interpreter.cc
  lift.cc
  lone_operator.cc
  recurrent_loop.cc
  regions.cc
  runaway.cc
  validate.cc
)
