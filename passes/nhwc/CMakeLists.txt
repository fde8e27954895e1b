target_sources(backflow PRIVATE
  fuse_convolutions.cc
)
