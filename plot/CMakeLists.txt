target_sources(backflow PRIVATE curves.cc)
