// What training needs to know about a net and its parameters.
#pragma once

#include <backflow/net.h>
#include <backflow/workspace.h>

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "controlflow/constructs.h"

namespace backflow {

struct ParameterUse {
  std::string name;
  std::vector<std::string> scopes;  ///< Of the operators that read it, in order, each once.
  bool is_trained = false;          ///< By default.
  bool is_buffer = false;           ///< It would be trained, but that an ONNX model shows it to be a fixed table.
};

/// In the order of their names. All floats are trained by default, other than normalisation statistics, the weights of
/// a loss, and an ONNX model's scalar initializers, factors for resizing, and buffers.
std::vector<ParameterUse> describe_parameters(const Net& net, const TensorMap& parameters);
std::vector<std::string> trained_by_default(const Net& net, const TensorMap& parameters);
std::vector<std::string> buffers_among(const Net& net, const TensorMap& parameters);

/// A scope as PyTorch would name the module: "Net/Sequential[features]/Conv2d[0]" and "features/features.0" are both
/// "features.0".
std::string module_path(std::string_view scope);

/// Whether choose_parameters() would take the word for some of these.
bool names_parameters(const Net& net, const TensorMap& parameters, const std::string& word);

/// The blobs that choose_parameters() would freeze for these words.
std::set<std::string> parameters_named(const Net& net, const TensorMap& parameters,
                                       const std::vector<std::string>& words);

/// Lists among the net's inputs those of `names` that the workspace holds, so that differentiate() gives zeros for
/// one that the net never reads, and still refuses a misspelt name.
void declare_inputs(Net& net, const Workspace& workspace, const std::vector<std::string>& names);

/// Whether in_evaluation_mode() would change a batch normalisation or an ONNX Dropout.
bool is_in_training_mode(const Net& net);

/// Makes each batch normalisation that is trained keep its running statistics up, and each that is frozen use them.
/// So do all if rows run one at a time, since one row has no statistics to speak of.
Net in_training_mode(Net net, const std::vector<std::string>& trained, bool per_example = false);

/// Whether the operator only passes its first input on, as exporters do to share equal weights.
bool is_copy(const Operator& op);

/// Follows copies back to the blob that they began with, through Calls too.
class Originals {
 public:
  /// The net must outlive this, unchanged.
  explicit Originals(const Net& net);
  std::string_view operator()(std::string_view name) const;

 private:
  std::unordered_map<std::string_view, std::string_view> originals_;
};

/// A net that sets each of the parameters.
Net init_net(const TensorMap& parameters);

}  // namespace backflow
