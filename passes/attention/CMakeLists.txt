target_sources(backflow PRIVATE
  fuse_attention.cc
  layout.cc
  pattern.cc
  placement.cc
  primitives.cc
  views.cc
)
