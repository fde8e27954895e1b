#include "train/ties.h"

#include <backflow/model.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "ops/registry.h"
#include "runtime/fail.h"
#include "runtime/glob.h"
#include "runtime/provenance.h"
#include "train/model.h"

namespace backflow {
namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;
using Readers = std::map<std::string, std::vector<const Operator*>, std::less<>>;

bool is_onnx_copy(const Operator& op) { return op.domain == kOnnxDomain && is_copy(op); }

// Of each initializer that holds an array of floats.
Readers readers_of_weights(const Net& net) {
  Readers readers;
  for_each_operator(net, [&](const Operator& op) {
    if (!is_of_onnx(op.domain)) return;
    for (const std::string& name : op.inputs) {
      const auto found = net.initializers.find(name);
      if (found == net.initializers.end() || !is_float(found->second.dtype()) || found->second.rank() == 0) continue;
      readers[name].push_back(&op);
    }
  });
  return readers;
}

bool is_filled_with_one_value(const Tensor& tensor) {
  const size_t step = size_of(tensor.dtype());
  const auto* bytes = static_cast<const char*>(tensor.bytes());
  return tensor.size() == 0 || std::memcmp(bytes, bytes + step, tensor.byte_size() - step) == 0;
}

std::string listed(const Pairs& pairs, std::string_view link) {
  constexpr size_t kMostShown = 3;
  std::string text;
  for (const auto& [first, second] : std::span(pairs).first(std::min(pairs.size(), kMostShown))) {
    text += fmt::format("{}{} {} {}", text.empty() ? "" : ", ", quote(first), link, quote(second));
  }
  return pairs.size() > kMostShown ? fmt::format("{}, and {} more", text, pairs.size() - kMostShown) : text;
}

// A weight that shares an initializer with a running statistic is not trained at all, which is as bad.
Pairs aliases_that_matter(const Net& net, const std::set<std::string>& trained) {
  const std::map<std::string, std::string> aliases = aliases_of_initializers(net);
  if (aliases.empty()) return {};
  Net untied = net;
  untie(untied, {"*"});
  const std::vector<std::string> now = trained_by_default(net, net.initializers);
  const std::vector<std::string> apart = trained_by_default(untied, untied.initializers);
  Pairs pairs;
  for (const auto& [alias, original] : aliases) {
    const bool is_held_back = !std::ranges::binary_search(now, original) &&
                              (std::ranges::binary_search(apart, original) || std::ranges::binary_search(apart, alias));
    if (trained.contains(original) || is_held_back) pairs.emplace_back(alias, original);
  }
  return pairs;
}

// A parameter that the module had is gone, and its layer reads one that others read too. A true tie looks the same,
// but is seldom between like operators, and the exporter merges only small tensors.
Pairs merged_without_alias(const Net& net, const Readers& readers, const std::set<std::string>& trained) {
  constexpr int64_t kLargestMerged = 1024;
  std::multimap<std::string, std::string> lost;  // by module
  for (const std::string& name : provenance_of(net).lost_parameters) {
    const size_t dot = name.rfind('.');
    lost.emplace(dot == std::string::npos ? "" : name.substr(0, dot), name);
  }
  std::map<std::string, std::string> merged;
  for (const auto& [weight, ops] : readers) {
    if (lost.empty() || ops.size() < 2 || !trained.contains(weight)) continue;
    const Tensor& value = net.initializers.at(weight);
    const bool are_alike = std::ranges::count(ops, ops[0]->type, &Operator::type) == std::ssize(ops);
    if (!(are_alike && value.size() <= kLargestMerged) && !is_filled_with_one_value(value)) continue;
    for (const Operator* op : ops) {
      const auto [first, last] = lost.equal_range(module_path(op->scope));
      const auto ending = [](std::string_view name) { return name.substr(name.rfind('.') + 1); };
      const auto same =
          std::find_if(first, last, [&](const auto& one) { return ending(one.second) == ending(weight); });
      if (first != last) merged.emplace((same != last ? same : first)->second, weight);
    }
  }
  return {merged.begin(), merged.end()};
}

bool is_transpose_of(const Tensor& a, const Tensor& b) {
  const int64_t rows = a.shape()[0], columns = a.shape()[1];
  if (b.dtype() != a.dtype() || b.shape() != Shape{columns, rows}) return false;
  const size_t size = size_of(a.dtype());
  const auto at = [size](const Tensor& tensor, int64_t i) {
    return static_cast<const char*>(tensor.bytes()) + i * size;
  };
  for (int64_t i = 0; i < rows * columns; ++i) {
    if (std::memcmp(at(a, i), at(b, i % columns * rows + i / columns), size) != 0) return false;
  }
  return true;
}

// Equal matrices may also be layers that began as copies of one another, so those count only beside an embedding.
Pairs split_weights(const Net& net, const Readers& readers, const std::set<std::string>& trained) {
  const auto is_table = [&](const std::string& name) {
    return std::ranges::count(readers.at(name), "Gather", &Operator::type) > 0;
  };
  std::map<std::string, std::vector<std::string>> alike;  // by what a transposition keeps: the size and two corners
  Pairs pairs;
  for (const auto& [name, ops] : readers) {
    const Tensor& value = net.initializers.at(name);
    if (value.rank() != 2 || is_filled_with_one_value(value)) continue;
    const std::string_view bytes(static_cast<const char*>(value.bytes()), value.byte_size());
    const size_t size = size_of(value.dtype());
    std::vector<std::string>& others =
        alike[fmt::format("{} {}{}", value.size(), bytes.substr(0, size), bytes.substr(bytes.size() - size))];
    for (const std::string& other : others) {
      if (!trained.contains(name) && !trained.contains(other)) continue;
      const Tensor& earlier = net.initializers.at(other);
      if (earlier == value ? is_table(name) != is_table(other) : is_transpose_of(earlier, value))
        pairs.emplace_back(other, name);
    }
    others.push_back(name);
  }
  return pairs;
}

}  // namespace

std::map<std::string, std::string> aliases_of_initializers(const Net& net) {
  const Readers readers = readers_of_weights(net);
  std::map<std::string, std::string> aliases;
  for (const Operator& op : net.operators) {
    if (!is_onnx_copy(op) || std::ranges::count(net.outputs, op.outputs[0]) > 0) continue;
    if (const auto found = readers.find(op.inputs[0]); found != readers.end() && found->second.size() > 1) {
      aliases[op.outputs[0]] = op.inputs[0];
    }
  }
  return aliases;
}

void untie(Net& net, const std::vector<std::string>& words) {
  const std::map<std::string, std::string> aliases = aliases_of_initializers(net);
  TensorMap freed;
  for (const std::string& word : words) {
    const auto fits = [&](const std::string& name) { return name == word || matches_glob(word, name); };
    std::vector<std::string> known;
    bool finds_one = false;
    for (const auto& [alias, original] : aliases) {
      known.push_back(original);
      if (!fits(alias) && !fits(original)) continue;
      freed[alias] = net.initializers.at(original);
      finds_one = true;
    }
    if (!finds_one)
      fail("{} is no initializer that has an alias, so there is nothing to untie.{}", quote(word),
           did_you_mean(word, known));
  }
  std::vector<std::string> request{"untie"};
  for (const auto& [alias, value] : freed) request.push_back(alias);
  change_on_request(net, request, [&] {
    std::erase_if(net.operators, [&](const Operator& op) { return is_onnx_copy(op) && freed.contains(op.outputs[0]); });
  });
  net.initializers.merge(freed);
}

std::vector<std::string> doubts_about_ties(const Net& net, const std::vector<std::string>& trained) {
  const std::set<std::string> names(trained.begin(), trained.end());
  const Readers readers = readers_of_weights(net);
  std::vector<std::string> doubts;
  const auto doubt_merged = [&](const Pairs& pairs, const char* relation, const std::string& remedy) {
    doubts.push_back(fmt::format(
        "{}, so they stay equal in training. PyTorch's exporter merges weights that happen to be equal. Unless they "
        "are meant to be tied, {}.",
        listed(pairs, relation), remedy));
  };
  if (const Pairs pairs = aliases_that_matter(net, names); !pairs.empty()) {
    doubt_merged(pairs, "is a copy of",
                 fmt::format("add --untie {} (or --untie '*' for all), or export with keep_initializers_as_inputs=True",
                             quote(pairs[0].second)));
  }
  if (const Pairs pairs = merged_without_alias(net, readers, names); !pairs.empty()) {
    doubt_merged(pairs, "seems to have been merged into", "export with optimize=False");
  }
  if (const Pairs pairs = split_weights(net, readers, names); !pairs.empty()) {
    doubts.push_back(fmt::format(
        "{} hold the same numbers, but will be trained apart. If they were one tied weight, PyTorch's exporter has "
        "split it: export with optimize=False or, if dynamo=False, with do_constant_folding=False.",
        listed(pairs, "and")));
  }
  return doubts;
}

}  // namespace backflow
