target_sources(backflow PRIVATE launch.cc machine.cc plan.cc profile.cc program.cc)
