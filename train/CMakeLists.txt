target_sources(backflow PRIVATE batches.cc inference.cc model.cc optimizers.cc step.cc trainer.cc)
