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
  const bf::Net model = bf::load_net(argv[1]);
  const bf::Net init = bf::load_net(argv[2]);
  const bf::TensorMap data{{"image", bf::load_tensor(argv[3])}, {"label", bf::load_tensor(argv[4])}};

  bf::Workspace workspace;
  bf::run(init, workspace);

  bf::TrainOptions options{.metrics = {"accuracy"}, .optimizer = bf::Adam{.rate = 2e-3}, .batch = 128};
  options.on_step = [](const bf::Progress& progress) {
    if (progress.step % 100 == 0) std::printf("loss so far: %.4f\n", progress.metrics.at("loss"));
  };
  bf::train(model, workspace, data, options);
  std::printf("training accuracy: %.4f\n", bf::evaluate(model, workspace, data, options).at("accuracy"));

  bf::TensorMap weights;
  for (const bf::Operator& fill : init.operators) {
    for (const std::string& name : fill.outputs) weights[name] = workspace.tensor(name);
  }
  bf::save_tensors(weights, argv[5]);
} catch (const bf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
