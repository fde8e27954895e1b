target_sources(backflow PRIVATE executable.cc known_values.cc launch.cc machine.cc plan.cc plan_cache.cc profile.cc
                                program.cc)
