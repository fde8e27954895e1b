target_sources(backflow PRIVATE
  adding_scatters.cc
  common_subexpressions.cc
  dead_code.cc
  dead_fields.cc
  fuse_elementwise.cc
  fuse_products.cc
  fuse_scatters.cc
  fuse_updates.cc
  fused.cc
  loops.cc
  optimize.cc
  rewriter.cc
  simplify.cc
  strided_products.cc
  sparse_steps.cc
  types.cc
)
