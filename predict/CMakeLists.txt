target_sources(backflow PRIVATE inference.cc predict.cc)
