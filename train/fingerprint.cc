#include "train/fingerprint.h"

#include <zlib.h>

#include <algorithm>

#include "runtime/fail.h"
#include "train/step.h"

namespace backflow {
namespace {

constexpr std::string_view kFixed = "fixed/";
constexpr std::string_view kFree = "free/";

// Everything that has a length goes in with it, so that different lists cannot run together.
class Digest {
 public:
  void add_bytes(const void* bytes, size_t size) {
    if (size > 0) crc_ = crc32_z(crc_, static_cast<const Bytef*>(bytes), size);
  }
  void add(std::monostate /*nothing*/) {}
  void add(int64_t number) { add_bytes(&number, sizeof(number)); }
  void add(float number) { add_bytes(&number, sizeof(number)); }
  void add(std::string_view text) {
    add(std::ssize(text));
    add_bytes(text.data(), text.size());
  }
  void add(const Tensor& tensor) {
    add(describe(tensor));
    add_bytes(tensor.bytes(), tensor.byte_size());
  }
  void add(const Net& net) {
    add(std::ssize(net.operators));
    for (const Operator& op : net.operators) {
      add(op.domain);
      add(op.type);
      add(op.inputs);
      add(op.outputs);
      for (const Argument& argument : op.arguments) {
        add(argument.name);
        std::visit([this](const auto& value) { add(value); }, argument.value);
      }
    }
  }
  template <class T>
  void add(const std::vector<T>& list) {
    add(std::ssize(list));
    for (const T& item : list) add(item);
  }

  std::string text() const { return fmt::format("{:08x}", crc_); }

 private:
  uLong crc_ = 0;
};

template <class T>
std::string digest_of(const T& value) {
  Digest digest;
  digest.add(value);
  return digest.text();
}

// Large data may not be in memory, so evenly spaced rows stand for it.
std::string digest_of_data(const TensorMap& data) {
  constexpr size_t kMostBytes = size_t{16} << 20;
  constexpr size_t kMostRows = 4096;
  Digest digest;
  for (const auto& [name, tensor] : data) {
    digest.add(name);
    digest.add(describe(tensor));
    const size_t rows = tensor.shape()[0];
    const size_t row_bytes = tensor.byte_size() / rows;
    const size_t stride =
        tensor.byte_size() <= kMostBytes ? 1 : 1 + std::max(rows / kMostRows, tensor.byte_size() / kMostBytes);
    for (size_t row = 0; row < rows; row += stride) {
      digest.add_bytes(static_cast<const char*>(tensor.bytes()) + row * row_bytes, row_bytes);
    }
  }
  return digest.text();
}

std::vector<std::string> sorted(std::vector<std::string> names) {
  std::ranges::sort(names);
  return names;
}

}  // namespace

std::string checksum(const data::Metadata& texts, const TensorMap& tensors) {
  Digest digest;
  for (const auto& [name, text] : texts) {
    digest.add(name);
    digest.add(text);
  }
  for (const auto& [name, tensor] : tensors) {
    digest.add(name);
    digest.add(tensor);
  }
  return digest.text();
}

data::Metadata fingerprint(const Net& net, const TensorMap& data, const TrainOptions& options) {
  constexpr std::array kOptimizers{"sgd", "momentum", "adagrad", "adam", "adamw"};
  constexpr std::array kSchedules{"constant", "cosine", "linear", "step"};
  static_assert(kOptimizers.size() == std::variant_size_v<Optimizer>);
  std::vector<std::string> losses;
  for (const Loss& loss : options.losses) losses.insert(losses.end(), {loss.blob, loss.seed});
  const auto [rate, weight_decay] =
      std::visit([](const auto& chosen) { return std::pair(chosen.rate, chosen.weight_decay); }, options.optimizer);

  data::Metadata texts;
  const auto note = [&](std::string_view kind, const char* name, const auto& value) {
    texts[std::string(kind) + name] = fmt::format("{}", value);
  };
  note(kFixed, "model", "#" + digest_of(net));
  note(kFixed, "data", "#" + digest_of_data(data));
  note(kFixed, "loss", "#" + digest_of(losses));
  note(kFixed, "choice of trained blobs", "#" + digest_of(sorted(options.wrt)));
  note(kFixed, "list of metrics", "#" + digest_of(reported_values(options)));
  note(kFixed, "optimizer", kOptimizers[options.optimizer.index()]);
  note(kFixed, "batch", options.batch);
  note(kFixed, "seed", options.seed);
  note(kFree, "rate", rate);
  note(kFree, "weight decay", weight_decay);
  note(kFree, "schedule", kSchedules.at(static_cast<size_t>(options.schedule)));
  note(kFree, "warm-up", options.warmup);
  note(kFree, "limit on the norm", options.update.clip_norm);
  note(kFree, "limit on each value", options.update.clip_value);
  note(kFree, "number of epochs", options.epochs);
  note(kFree, "per-example setting", options.per_example);
  note(kFree, "number of processes", options.peers.count);
  return texts;
}

std::vector<std::string> compare_runs(const data::Metadata& saved, const data::Metadata& current) {
  std::vector<std::string> changes;
  std::string faults;
  for (const auto& [key, now] : current) {
    const auto then = saved.find(key);
    if (then == saved.end() || then->second == now) continue;
    const std::string_view name = std::string_view(key).substr(key.find('/') + 1);
    std::string change = now.starts_with('#')
                             ? fmt::format("the {} is not the same", name)
                             : fmt::format("the {} was {}, and is now {}", name, quote(then->second), quote(now));
    if (key.starts_with(kFixed)) faults += (faults.empty() ? "" : "; ") + change;
    changes.push_back(std::move(change));
  }
  if (!faults.empty()) fail("{}", faults);
  return changes;
}

}  // namespace backflow
