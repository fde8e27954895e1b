// Differentiates and fine-tunes a pretrained sentence encoder, all-MiniLM-L6-v2. scripts/minilm fetches it and runs
// this.
#include <backflow/backflow.h>

#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <sstream>

namespace bf = backflow;

namespace {

struct Pair {
  const char* first;
  const char* second;
  float similarity;  // What fine-tuning aims at.
};

constexpr std::array kPairs{Pair{"a dog chases the ball", "the puppy is playing outside", 0.9F},
                            Pair{"the bank raised its rates", "we sat on the river bank", 0},
                            Pair{"she plays the violin", "she is a musician", 0.9F}};
constexpr const char* kEmbeddings = "embeddings.word_embeddings.weight";

// Each word above is one token, so this needs no more of a tokeniser than the list of words.
bf::TensorMap tokenise(const std::vector<std::string>& vocabulary) {
  constexpr int64_t kLength = 8;
  const bf::Shape shape{2 * std::ssize(kPairs), kLength};
  std::vector<int64_t> ids;
  std::vector<float> targets;
  for (const Pair& pair : kPairs) {
    for (const std::string sentence : {pair.first, pair.second}) {
      std::istringstream words("[CLS] " + sentence + " [SEP]");
      for (int64_t i = 0; i < kLength; ++i) {
        std::string word = "[PAD]";
        words >> word;
        const auto found = std::ranges::find(vocabulary, word);
        if (found == vocabulary.end()) throw bf::Error("the vocabulary lacks " + word);
        ids.push_back(found - vocabulary.begin());
      }
    }
    targets.push_back(pair.similarity);
  }
  const bf::Tensor tokens = bf::Tensor::from(shape, ids);
  return {{"input_ids", tokens},
          {"attention_mask", tokens.cast(bf::DType::kBool).cast(bf::DType::kInt64)},  // [PAD] is token 0.
          {"token_type_ids", bf::Tensor::zeros(bf::DType::kInt64, shape)},
          {"target", bf::Tensor::from({std::ssize(targets)}, targets)}};
}

// A sentence is the sum of its tokens, and the similarity of a pair is their cosine.
bf::Net with_similarity(bf::Net net) {
  const auto add = [&](const char* type, std::vector<std::string> inputs, std::vector<std::string> outputs,
                       bf::Arguments arguments = {}) {
    bf::Operator& op = net.add(type, std::move(inputs), std::move(outputs), std::move(arguments));
    op.domain = "onnx";
    op.version = 18;
  };
  add("Cast", {"attention_mask"}, {"mask"}, {{"to", 1}});
  add("Einsum", {"last_hidden_state", "mask"}, {"sentences"}, {{"equation", "std,st->sd"}});
  add("LpNormalization", {"sentences"}, {"directions"});
  add("Constant", {}, {"by_pairs"}, {{"value_ints", {std::ssize(kPairs), -1}}});
  add("Reshape", {"directions", "by_pairs"}, {"pairs"});
  add("Split", {"pairs"}, {"first", "second"}, {{"axis", 1}, {"num_outputs", 2}});
  add("Einsum", {"first", "second"}, {"similarity"}, {{"equation", "pd,pd->p"}});
  add("Sub", {"similarity", "target"}, {"error"});
  add("ReduceSumSquare", {"error"}, {"loss"}, {{"keepdims", 0}});
  return net;
}

// Moves each word of the first pair along its gradient, and compares the change with what the gradient predicts.
bool gradient_holds(const bf::Net& net, const bf::TensorMap& data, const std::vector<std::string>& vocabulary) {
  bf::Workspace workspace;
  workspace.set(data);
  workspace.set("first_pair", bf::Tensor::from({std::ssize(kPairs)}, std::vector<float>{1, 0, 0}));
  const auto [backward, gradients] =
      bf::differentiate(net, {.losses = {{"similarity", "first_pair"}}, .wrt = {kEmbeddings}});
  bf::compile(backward, {.fetch = {"similarity", gradients[0].name}}).run(workspace);
  std::printf("\"%s\" and \"%s\" have the similarity %.4f.\n\n%-10s %10s %20s\n", kPairs[0].first, kPairs[0].second,
              workspace.tensor("similarity").data<float>()[0], "word", "gradient", "central difference");

  const bf::Program forward = bf::compile(net, {.fetch = {"similarity"}});
  const bf::Tensor gradient = workspace.tensor(gradients[0].name);
  const int64_t width = gradient.shape()[1];
  const bf::Tensor& ids = data.at("input_ids");
  bool holds = true;
  for (const int64_t id : ids.values<int64_t>().first(2 * ids.shape()[1])) {
    if (vocabulary[id].starts_with('[')) continue;
    const float* row = gradient.data<float>() + id * width;
    const double slope = std::sqrt(std::inner_product(row, row + width, row, 0.0));
    const auto similarity_at = [&](double step) {
      bf::Tensor table = net.initializers.at(kEmbeddings);
      float* moved = table.mutable_data<float>() + id * width;
      for (int64_t i = 0; i < width; ++i) moved[i] += static_cast<float>(step * row[i] / slope);
      workspace.set(kEmbeddings, table);
      forward.run(workspace);
      return workspace.tensor("similarity").data<float>()[0];
    };
    constexpr double kStep = 0.004;
    const double difference = (similarity_at(kStep) - similarity_at(-kStep)) / (2 * kStep);
    std::printf("%-10s %10.5f %20.5f\n", vocabulary[id].c_str(), slope, difference);
    holds &= std::abs(difference - slope) <= 2e-3 * slope;
  }
  return holds;
}

bool loss_falls(const bf::Net& net, const bf::TensorMap& data) {
  bf::GradientOptions options{.losses = {"loss"}};
  for (const auto& [name, weight] : net.initializers) {
    if (bf::is_float(weight.dtype())) options.wrt.push_back(name);
  }
  const auto [backward, gradients] = bf::differentiate(net, options);
  const bf::Program step = bf::compile(bf::Adam{.rate = 5e-6}.apply(backward, gradients), {.fetch = {"loss"}});
  bf::Workspace workspace;
  workspace.set(data);
  std::printf("\nFine-tuning %zu tensors:\n", gradients.size());
  std::array<float, 8> losses{};
  for (float& loss : losses) {
    step.run(workspace);
    loss = workspace.tensor("loss").item<float>();
    std::printf("loss %.5f\n", loss);
  }
  return losses.back() < losses.front() / 2;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("usage: minilm MODEL.onnx VOCAB.txt\n", stderr);
    return 2;
  }
  std::ifstream file(argv[2]);
  if (!file) throw bf::Error(std::string("cannot read ") + argv[2]);
  std::vector<std::string> vocabulary;
  for (std::string word; std::getline(file, word);) vocabulary.push_back(word);
  const bf::TensorMap data = tokenise(vocabulary);
  const bf::Net net = with_similarity(bf::load_net(argv[1]));
  if (!gradient_holds(net, data, vocabulary)) throw bf::Error("the gradient disagrees with the central difference");
  if (!loss_falls(net, data)) throw bf::Error("fine-tuning did not halve the loss");
} catch (const bf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
