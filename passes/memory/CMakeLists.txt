target_sources(backflow PRIVATE
  clip_in_updates.cc
  cross_entropy.cc
  fuse_losses.cc
  lifetimes.cc
  order_steps.cc
  redo_cheap_values.cc
)
