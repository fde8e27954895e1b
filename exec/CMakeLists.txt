target_sources(backflow PRIVATE program.cc)
