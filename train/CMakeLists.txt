target_sources(backflow PRIVATE criteria.cc dependence.cc parameters.cc predict.cc)

target_sources(backflow PRIVATE batches.cc inference.cc model.cc optimizers.cc step.cc trainer.cc)
