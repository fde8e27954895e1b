target_sources(backflow PRIVATE layers.cc module.cc)
