target_sources(backflow PRIVATE fixed_values.cc fold_into_weights.cc pack_weights.cc)
