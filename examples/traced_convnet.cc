// A convolutional net for Fashion-MNIST (Zalando Research; Debian's dataset-fashion-mnist), written in C++ and traced.
//
//   traced_convnet [EPOCHS [ROWS]]     ROWS shortens both the training and the test set
#include <backflow/backflow.h>

#include <cstdio>
#include <string>

namespace bf = backflow;
namespace nn = backflow::nn;
using bf::Array;

struct ConvNet : nn::Module<ConvNet> {
  nn::Sequential features = add("features", nn::Sequential{
                                                nn::Conv2d(1, 32, 3, {.padding = 1}),
                                                nn::ReLU(),
                                                nn::MaxPool2d(2),
                                                nn::Conv2d(32, 64, 3, {.padding = 1}),
                                                nn::ReLU(),
                                                nn::MaxPool2d(2),
                                            });
  nn::Sequential head = add("head", nn::Sequential{nn::Flatten(), nn::Dropout(0.3), nn::Linear(64 * 7 * 7, 256),
                                                   nn::ReLU(), nn::Dropout(0.3), nn::Linear(256, 10)});

  Array forward(const Array& image) const { return head(features(bf::expand_dims(image / 255.0, 1))); }
};

bf::TensorMap load(const std::string& set, int64_t rows) {
  const auto read = [&](const char* file) {
    return bf::slice(bf::load_tensor("/usr/share/datasets/fashion-mnist/" + set + file), 0, rows).tensor();
  };
  return {{"image", read("-images-idx3-ubyte.gz")}, {"label", read("-labels-idx1-ubyte.gz")}};
}

int main(int argc, char** argv) try {
  const int64_t epochs = argc > 1 ? std::stoll(argv[1]) : 8;
  const int64_t rows = argc > 2 ? std::stoll(argv[2]) : 60000;

  const ConvNet model;
  const auto score = [&](const Array& image, const Array& label) {
    const Array logits = model(image);
    return bf::NamedArrays{{"loss", cross_entropy(logits, label)}, {"accuracy", mean(argmax(logits) == label)}};
  };
  const bf::Net net = bf::trace(score, bf::Input{"image", bf::DType::kUint8, {-1, 28, 28}},
                                bf::Input{"label", bf::DType::kUint8, {-1}});

  bf::TrainOptions options{.metrics = {"accuracy"}, .optimizer = bf::Adam{.rate = 2e-3}};
  options.schedule = bf::Schedule::kCosine;
  options.epochs = epochs;
  options.on_step = [](const bf::Progress& now) {
    if (now.ends_epoch) std::printf("epoch %d: loss %.4f\n", static_cast<int>(now.epoch), now.metrics.at("loss"));
  };
  bf::Workspace weights;
  bf::train(net, weights, load("train", rows), options);
  std::printf("test accuracy: %.4f\n", bf::evaluate(net, weights, load("t10k", rows), options).at("accuracy"));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
