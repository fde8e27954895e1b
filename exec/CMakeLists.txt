target_sources(backflow PRIVATE blame.cc executable.cc first_state.cc known_values.cc launch.cc machine.cc plan.cc
                                plan_cache.cc profile.cc program.cc prologue.cc row_results.cc spread_plan.cc
                                spread_runner.cc weights.cc)
add_subdirectory(small)
