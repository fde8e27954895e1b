target_sources(backflow PRIVATE
  batches.cc
  checkpoint.cc
  criteria.cc
  dependence.cc
  ending.cc
  fingerprint.cc
  finite_guard.cc
  gradient_sums.cc
  held_out.cc
  history.cc
  init_net.cc
  label_weight.cc
  model.cc
  non_finite.cc
  optimizers.cc
  parameters.cc
  peers.cc
  rows.cc run.cc
  run_record.cc
  run_state.cc
  split_step.cc
  step.cc
  ties.cc
  trainer.cc
)
