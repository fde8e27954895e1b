target_sources(backflow PRIVATE
  batches.cc
  checkpoint.cc
  criteria.cc
  dependence.cc
  fingerprint.cc
  history.cc
  inference.cc
  model.cc
  non_finite.cc
  optimizers.cc
  parameters.cc
  peers.cc
  predict.cc
  split_step.cc
  step.cc
  trainer.cc
)
