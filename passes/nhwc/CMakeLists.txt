target_sources(backflow PRIVATE
  fuse_convolutions.cc
  fuse_normalizations.cc
  layout.cc
  move_channels_last.cc
  primitives.cc
)
