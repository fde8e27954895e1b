target_sources(backflow PRIVATE args.cc clone.cc evaluator.cc graph.cc places.cc print.cc scope.cc type.cc verify.cc)
