// Which parameters are trained: by default, and by name, glob or scope.
#include <backflow/model.h>

#include <set>

#include "controlflow/constructs.h"
#include "controlflow/faults.h"
#include "controlflow/inline_do.h"
#include "ops/registry.h"
#include "runtime/fail.h"
#include "runtime/glob.h"
#include "runtime/provenance.h"
#include "train/model.h"
#include "train/non_finite.h"

namespace backflow {
namespace {

// Inputs that hold floats but are not learned by gradient: all from `first` on.
struct UntrainedInputs {
  std::string_view domain;
  std::string_view type;
  size_t first;
};

constexpr UntrainedInputs kUntrainedInputs[] = {
    {"", "SpatialBN", 3},
    {"", "SoftmaxWithLoss", 2},
    {kOnnxDomain, "BatchNormalization", 3},
    {kOnnxDomain, "SoftmaxCrossEntropyLoss", 2},
    {kOnnxDomain, "NegativeLogLikelihoodLoss", 2},
    {kOnnxDomain, "Resize", 1},
    {kOnnxDomain, "Upsample", 1},
    {kMicrosoftDomain, "RotaryEmbedding", 2},
    {kMicrosoftDomain, "GroupQueryAttention", 3},
};

bool is_learned(const Operator& op, size_t input) {
  return std::ranges::none_of(kUntrainedInputs, [&](const UntrainedInputs& row) {
    return op.type == row.type && op.domain == row.domain && input >= row.first;
  });
}

// Whether the pattern matches a path, or a module that holds it.
bool covers(const std::string& pattern, std::string_view path) {
  return matches_glob(pattern, path) || matches_glob(pattern + "/*", path) || matches_glob(pattern + ".*", path);
}

// PyTorch's older exporter does not mark buffers, so the common ones are known by name, and masks by their infinities.
bool is_buffer(const Net& net, const std::string& name) {
  constexpr std::string_view kNames[] = {"inv_freq",
                                         "original_inv_freq",
                                         "cos_cached",
                                         "sin_cached",
                                         "cos_cache",
                                         "sin_cache",
                                         "freqs_cis",
                                         "freqs_cos",
                                         "freqs_sin",
                                         "running_mean",
                                         "running_var",
                                         "causal_mask",
                                         "attn_mask",
                                         "masked_bias",
                                         "tril",
                                         "weight_mask",
                                         "relative_coords_table"};
  const auto initial = net.initializers.find(name);
  if (initial == net.initializers.end()) return false;
  return provenance_of(net).buffers.contains(name) ||
         std::ranges::count(kNames, std::string_view(name).substr(name.find_last_of("./") + 1)) > 0 ||
         !is_finite(initial->second);
}

bool matches_from_root(const std::string& pattern, const ParameterUse& parameter) {
  return covers(pattern, parameter.name) || std::ranges::any_of(parameter.scopes, [&](const std::string& scope) {
           return covers(pattern, scope) || covers(pattern, module_path(scope));
         });
}

bool matches_inside(const std::string& pattern, const ParameterUse& parameter) {
  return std::ranges::any_of(parameter.scopes, [&](const std::string& scope) {
    return covers("*/" + pattern, scope) || covers("*." + pattern, module_path(scope));
  });
}

class Chooser {
 public:
  Chooser(const Net& net, const TensorMap& parameters) : parameters_(describe_parameters(net, parameters)) {
    for (const ParameterUse& parameter : parameters_) blobs_[parameter.name] = Role::kParameter;
    for (const std::string& name : net.inputs) blobs_.emplace(name, Role::kInput);
    for_each_operator(net, [&](const Operator& op) {
      for (const std::string& name : op.inputs) blobs_.emplace(name, Role::kInput);
      for (const std::string& name : op.outputs) blobs_.emplace(name, Role::kResult);
    });
  }

  /// Only an exact name reaches what is not trained by default or, for buffers, a word that matches nothing else.
  std::vector<std::string> named_by(const std::string& word, bool is_for_training) const {
    // A layer's result often has the name of its scope, and freezing a result would do nothing.
    const auto blob = blobs_.find(word);
    if (blob != blobs_.end() && blob->second != Role::kResult) return {word};
    for (const auto matches : {matches_from_root, matches_inside}) {
      std::vector<std::string> names;
      std::vector<std::string> buffers;
      const ParameterUse* untrained = nullptr;
      for (const ParameterUse& parameter : parameters_) {
        if (!matches(word, parameter)) continue;
        if (parameter.is_trained || !is_for_training) {
          names.push_back(parameter.name);
        } else if (parameter.is_buffer) {
          buffers.push_back(parameter.name);
        } else {
          untrained = &parameter;
        }
      }
      if (!names.empty()) return names;
      if (!buffers.empty()) return buffers;
      if (untrained != nullptr) {
        fail("{} matches only parameters that are not trained by default, such as {}. Give their exact names.",
             quote(word), quote(untrained->name));
      }
    }
    if (blob != blobs_.end() && is_for_training) return {word};
    fail("no parameter, input or scope matches {}.{}", quote(word), hint_for(word));
  }

  std::set<std::string> left_out_by(const std::vector<std::string>& words) const {
    std::set<std::string> names;
    for (const std::string& word : words) {
      for (std::string& name : named_by(word, false)) names.insert(std::move(name));
    }
    return names;
  }

  bool matches_any(const std::string& word) const {
    return std::ranges::any_of(parameters_, [&](const ParameterUse& parameter) {
      return (parameter.is_trained || parameter.is_buffer) &&
             (matches_from_root(word, parameter) || matches_inside(word, parameter));
    });
  }

 private:
  enum class Role : uint8_t { kParameter, kInput, kResult };

  std::string hint_for(const std::string& word) const {
    std::set<std::string> known;
    for (const auto& [name, role] : blobs_) {
      if (role != Role::kResult) known.emplace(name);
    }
    for (const ParameterUse& parameter : parameters_) {
      known.insert(parameter.name.substr(0, parameter.name.rfind('.')));
      for (const std::string& scope : parameter.scopes) known.insert({scope, module_path(scope)});
    }
    const std::string hint = did_you_mean(word, std::vector(known.begin(), known.end()));
    return hint.empty() ? " `backflow show` lists the parameters and their scopes." : hint;
  }

  std::vector<ParameterUse> parameters_;
  std::unordered_map<std::string_view, Role> blobs_;
};

using Places = std::unordered_map<std::string_view, size_t>;

// Calls `visit(op, input, place)` wherever an operator reads one of the blobs, or a copy, or what a function calls it.
void for_each_read(const Net& net, const Places& places,
                   const std::function<void(const Operator&, size_t, size_t)>& visit) {
  const Originals original(net);
  walk(net.operators, [&](const Operator& op, int /*depth*/) {
    const Construct construct = construct_of(op);
    if (construct != Construct::kNone && !holds_function(construct)) return Walk::kEnter;
    if (holds_function(construct)) at_operator(op, [&] { check_construct(op, construct); });
    const Net* function = holds_function(construct) ? op.subnet("net") : nullptr;
    Places inner;
    for (size_t i = 0; i < (function != nullptr ? function->inputs : op.inputs).size(); ++i) {
      auto found = places.find(op.inputs[i]);
      if (found == places.end()) found = places.find(original(op.inputs[i]));
      if (found == places.end()) continue;
      function == nullptr ? visit(op, i, found->second) : void(inner[function->inputs[i]] = found->second);
    }
    if (function != nullptr) for_each_read(*function, inner, visit);
    return Walk::kSkip;
  });
}

}  // namespace

std::string module_path(std::string_view scope) {
  const bool has_classes = scope.find('[') != std::string_view::npos;
  std::string path;
  std::string previous;
  for (size_t start = 0, end = 0; start < scope.size(); start = end + 1) {
    end = std::min(scope.find('/', start), scope.size());
    std::string_view name = scope.substr(start, end - start);
    if (const size_t open = name.find('['); open != std::string_view::npos && name.ends_with(']')) {
      name = name.substr(open + 1, name.size() - open - 2);
    } else if (has_classes && start == 0) {
      continue;
    }
    const size_t repeated = name.starts_with(path + ".")       ? path.size() + 1
                            : name.starts_with(previous + ".") ? previous.size() + 1
                                                               : 0;
    path.append(path.empty() ? "" : ".").append(name.substr(repeated));
    previous = name;
  }
  return path;
}

std::vector<ParameterUse> describe_parameters(const Net& net, const TensorMap& parameters) {
  if (parameters.empty()) return {};
  check_nesting(net);
  const auto is_do = [](const Operator& op) { return construct_of(op) == Construct::kDo; };
  if (any_operator(net, is_do) && !any_operator(net, is_gradient_do)) {
    Net inlined = net;
    inline_do(inlined);
    return describe_parameters(inlined, parameters);
  }

  const bool is_onnx = any_operator(net, [](const Operator& op) { return is_of_onnx(op.domain); });
  std::vector<ParameterUse> list;
  Places places;
  list.reserve(parameters.size());
  for (const auto& [name, tensor] : parameters) {
    const bool is_setting = is_onnx && tensor.rank() == 0 && net.initializers.contains(name);
    places[name] = list.size();
    list.push_back({.name = name, .is_trained = is_float(tensor.dtype()) && !is_setting});
  }
  // A trace freezes a parameter by letting only StopGradient read it.
  std::map<size_t, bool> is_stopped;
  for_each_read(net, places, [&](const Operator& op, size_t input, size_t place) {
    ParameterUse& parameter = list[place];
    parameter.is_trained &= is_learned(op, input);
    is_stopped.try_emplace(place, true).first->second &= op.domain == kPrimitiveDomain && op.type == "StopGradient";
    if (!op.scope.empty() && std::ranges::find(parameter.scopes, op.scope) == parameter.scopes.end()) {
      parameter.scopes.push_back(op.scope);
    }
  });
  for (const auto& [place, stopped] : is_stopped) list[place].is_trained &= !stopped;
  for (ParameterUse& parameter : list) {
    parameter.is_buffer = is_onnx && parameter.is_trained && is_buffer(net, parameter.name);
    parameter.is_trained &= !parameter.is_buffer;
  }
  return list;
}

std::vector<std::string> trained_by_default(const Net& net, const TensorMap& parameters) {
  std::vector<std::string> names;
  for (ParameterUse& parameter : describe_parameters(net, parameters)) {
    if (parameter.is_trained) names.push_back(std::move(parameter.name));
  }
  return names;
}

std::vector<std::string> buffers_among(const Net& net, const TensorMap& parameters) {
  std::vector<std::string> names;
  for (ParameterUse& parameter : describe_parameters(net, parameters)) {
    if (parameter.is_buffer) names.push_back(std::move(parameter.name));
  }
  return names;
}

bool names_parameters(const Net& net, const TensorMap& parameters, const std::string& word) {
  return parameters.contains(word) || Chooser(net, parameters).matches_any(word);
}

std::set<std::string> parameters_named(const Net& net, const TensorMap& parameters,
                                       const std::vector<std::string>& words) {
  return Chooser(net, parameters).left_out_by(words);
}

std::vector<std::string> choose_parameters(const Net& net, const TensorMap& parameters,
                                           const std::vector<std::string>& wrt,
                                           const std::vector<std::string>& freeze) {
  check_nesting(net);
  const Chooser chooser(net, parameters);
  std::set<std::string> passed = chooser.left_out_by(freeze);
  std::vector<std::string> chosen;
  const auto add = [&](std::vector<std::string> names) {
    for (std::string& name : names) {
      if (passed.insert(name).second) chosen.push_back(std::move(name));
    }
  };
  if (wrt.empty()) add(trained_by_default(net, parameters));
  for (const std::string& word : wrt) add(chooser.named_by(word, true));
  if (chosen.empty() && !freeze.empty()) fail("every parameter is frozen, so nothing is left to train");
  return chosen;
}

}  // namespace backflow
