// Trains a model from a NetDef file for one epoch, and saves its weights. For example:
//
//   data=/usr/share/datasets/fashion-mnist
//   train_model examples/fashion_mnist/adaptive{,_init}.pbtxt $data/train-{images,labels}-* weights.safetensors
#include <backflow/backflow.h>

#include <cstdio>

namespace bf = backflow;

int main(int argc, char** argv) try {
  if (argc != 6) {
    std::fputs("usage: train_model MODEL INIT IMAGES LABELS OUT\n", stderr);
    return 2;
  }
  bf::TrainOptions options{.metrics = {"accuracy"}, .optimizer = bf::Adam{.rate = 2e-3}, .batch = 128};
  options.on_step = [](const bf::Progress& progress) {
    if (progress.step % 100 == 0) std::printf("loss so far: %.4f\n", progress.metrics.at("loss"));
  };
  bf::LoadedModel model(argv[1], {.init = argv[2], .training = options});
  const bf::LoadedModel::Data data = model.read_data({.data = {{"image", argv[3]}, {"label", argv[4]}}});
  model.check_save(argv[5]);

  model.train(data);
  model.save(argv[5]);
  std::printf("training accuracy: %.4f\n", model.evaluate(data.rows).at("accuracy"));
} catch (const bf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
