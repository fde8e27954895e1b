target_sources(backflow PRIVATE
  fuse_attention.cc
  fuse_rotary.cc
  layout.cc
  pattern.cc
  pieces.cc
  placement.cc
  primitives.cc
  readers.cc
  views.cc
)
