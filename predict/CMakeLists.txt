target_sources(backflow PRIVATE classifier.cc inference.cc predict.cc)
