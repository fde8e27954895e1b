// A packed LSTM tells English, Italian and Spanish words apart. The words are Debian's wamerican, witalian and
// wspanish.
//
//   packed_lstm [STEPS]
#include <backflow/backflow.h>

#include <cstdio>
#include <fstream>

namespace bf = backflow;
namespace nn = backflow::nn;
using bf::Array;

struct Classifier : nn::Module<Classifier> {
  nn::Embedding embed = add("embed", nn::Embedding(26, 16));
  nn::LSTM lstm = add("lstm", nn::LSTM(16, 96));
  nn::Linear head = add("head", nn::Linear(96, 3));

  Array forward(const Array& letters, const Array& lengths) const {
    const auto [outputs, state] = lstm(nn::pack_padded(embed(letters), lengths, true));
    return head(state[0][0]);  // h, after each word's own last letter
  }
};

// Rows of a word's padded letters, its length, its last letter and its language, for training and for the test.
constexpr int kLongest = 16, kLength = 16, kLast = 17, kLanguage = 18, kColumns = 19;
std::array<Array, 2> load_words() {
  std::array<std::vector<int32_t>, 2> sets;
  int language = 0;
  for (const std::string name : {"american-english", "italian", "spanish"}) {
    std::ifstream file("/usr/share/dict/" + name);
    if (!file) throw bf::Error("cannot read /usr/share/dict/" + name);
    for (std::string word; std::getline(file, word);) {
      const int length = static_cast<int>(word.size());
      if (length < 3 || length > kLongest || std::ranges::any_of(word, [](char c) { return c < 'a' || c > 'z'; }))
        continue;
      // Words that begin alike stay together, so that the test holds few mere inflections of training words.
      std::vector<int32_t>& set = sets[(word[0] * 49 + word[1] * 7 + word[2]) % 23 == 0 ? 1 : 0];
      for (int i = 0; i < kLongest; ++i) set.push_back(i < length ? word[i] - 'a' : 0);
      set.insert(set.end(), {length, word.back() - 'a', language});
    }
    ++language;
  }
  return {reshape(bf::as_tensor(sets[0]), {-1, kColumns}), reshape(bf::as_tensor(sets[1]), {-1, kColumns})};
}

int main(int argc, char** argv) try {
  const int steps = argc > 1 ? std::stoi(argv[1]) : 4000;
  const auto [train, test] = load_words();
  const auto draw = [](const Array& rows, int n) {
    return rows[cast(bf::random_uniform({n}) * rows.size(0), bf::DType::kInt64)];
  };
  const Classifier model;
  const auto logits = [&](const Array& rows) { return model(slice(rows, 0, kLongest, 1), take(rows, kLength, 1)); };
  const auto loss = [&](const Array& rows) { return cross_entropy(logits(rows), take(rows, kLanguage, 1)); };

  const auto gradients = bf::jit(bf::value_and_grad(loss, model.parameters()));
  nn::Updater update(model.parameters(), bf::Adam{.rate = 5e-3});
  for (int step = 1; step <= steps; ++step) {
    const auto [value, by_name] = gradients(draw(train, 128));
    update(by_name);
    if (step % 500 == 0) std::printf("step %d: loss %.4f\n", step, value.item<double>());
  }

  const auto is = [](const Array& rows, int column, int count) {
    return take(rows, bf::as_tensor({column}), 1) == bf::arange(count);
  };
  const Array votes = matmul(transpose(is(train, kLast, 26) * 1.0), is(train, kLanguage, 3) * 1.0);
  const auto accuracy = [&test = test](const Array& scores) {
    return mean(argmax(scores) == take(test, kLanguage, 1)).item<double>();
  };
  std::printf("held-out accuracy on %d words: %.4f; by the last letter alone: %.4f\n", test.size(0).item<int>(),
              accuracy(logits(test)), accuracy(votes[take(test, kLast, 1)]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
