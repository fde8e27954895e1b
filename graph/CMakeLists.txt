target_sources(backflow PRIVATE args.cc evaluator.cc graph.cc print.cc scope.cc type.cc verify.cc)
