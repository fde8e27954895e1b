#include "train/fingerprint.h"

#include <algorithm>

#include "runtime/digest.h"
#include "runtime/fail.h"
#include "runtime/provenance.h"
#include "train/step.h"

namespace backflow {
namespace {

constexpr std::string_view kFixed = "fixed/";
constexpr std::string_view kFree = "free/";
constexpr const char* kOperators = "fixed/model";
constexpr const char* kTrained = "fixed/choice of trained blobs";
constexpr const char* kGiven = "model/given";
constexpr const char* kRevision = "model/revision";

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

std::string digest_of_choice(std::vector<std::string> names) {
  std::ranges::sort(names);
  return "#" + digest_of(names);
}

std::string text_at(const data::Metadata& texts, const char* key) {
  const auto found = texts.find(key);
  return found == texts.end() ? "" : found->second;
}

enum class Sameness : uint8_t { kSame, kOther, kUnknown };

// Either digest is proof: the operators outlive a file that is saved anew, and the file a change to its reader.
Sameness compare_models(const data::Metadata& saved, const data::Metadata& current) {
  const auto agree = [&](const char* key) { return text_at(saved, key) == text_at(current, key); };
  const bool both_given = !text_at(saved, kGiven).empty() && !text_at(current, kGiven).empty();
  if (agree(kOperators) || (both_given && agree(kGiven))) return Sameness::kSame;
  const bool is_as_given = text_at(current, kGiven) == text_at(current, kOperators).substr(1);
  return both_given || is_as_given || agree(kRevision) ? Sameness::kOther : Sameness::kUnknown;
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
  texts[kOperators] = "#" + digest_of(net);
  texts[kGiven] = given_digest(net);
  texts[kRevision] = std::to_string(kRevisionOfWrittenNets);
  set_trained(texts, options.wrt);
  note(kFixed, "data", "#" + digest_of_data(data));
  note(kFixed, "loss", "#" + digest_of(losses));
  note(kFixed, "list of metrics", "#" + digest_of(reported_values(options)));
  note(kFixed, "optimizer", kOptimizers[options.optimizer.index()]);
  note(kFixed, "batch", options.batch);
  note(kFixed, "seed", options.seed);
  note(kFree, "rate", rate);
  note(kFree, "weight decay", weight_decay);
  note(kFree, "choice of weights without decay", digest_of_choice(options.no_decay));
  std::visit(
      [&](const auto& chosen) {
        // Processes compare their texts one by one, so each optimiser has them all.
        for (const char* name : {"momentum", "pair of betas", "epsilon"}) note(kFree, name, "none");
        if constexpr (requires { chosen.momentum; }) note(kFree, "momentum", chosen.momentum);
        if constexpr (requires { chosen.beta1; })
          note(kFree, "pair of betas", fmt::format("{},{}", chosen.beta1, chosen.beta2));
        if constexpr (requires { chosen.epsilon; }) note(kFree, "epsilon", chosen.epsilon);
      },
      options.optimizer);
  note(kFree, "micro-batch", options.micro_batch);
  note(kFree, "schedule", kSchedules.at(static_cast<size_t>(options.schedule)));
  note(kFree, "warm-up", options.warmup);
  note(kFree, "limit on the norm", options.update.clip_norm);
  note(kFree, "limit on each value", options.update.clip_value);
  note(kFree, "number of epochs", options.epochs);
  note(kFree, "per-example setting", options.per_example);
  note(kFree, "number of processes", options.peers.count);
  return texts;
}

void set_trained(data::Metadata& run, const std::vector<std::string>& names) {
  run[kTrained] = digest_of_choice(names);
}

bool trains(const data::Metadata& run, const std::vector<std::string>& names) {
  return text_at(run, kTrained) == digest_of_choice(names);
}

std::vector<std::string> compare_runs(const data::Metadata& saved, const data::Metadata& current) {
  std::vector<std::string> changes;
  std::string faults;
  const Sameness model = compare_models(saved, current);
  if (model == Sameness::kUnknown) {
    changes.emplace_back(
        "another version of Backflow began this run, so of the model only the parameters are compared");
  }
  for (const auto& [key, now] : current) {
    if (key == kGiven || key == kRevision || (key == kOperators && model != Sameness::kOther)) continue;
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
