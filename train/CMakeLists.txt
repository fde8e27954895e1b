target_sources(backflow PRIVATE batches.cc model.cc optimizers.cc step.cc trainer.cc)
