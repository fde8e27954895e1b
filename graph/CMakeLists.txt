target_sources(backflow PRIVATE args.cc evaluator.cc graph.cc print.cc type.cc verify.cc)
