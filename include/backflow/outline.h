// What can be known of a net without running it.
#pragma once

#include <string>
#include <vector>

#include <backflow/gradient.h>
#include <backflow/net.h>

namespace backflow {

/// Lists, prints and draws a net, as `backflow show` does.
class NetOutline {
 public:
  struct Weight {
    std::string name;
    Tensor value;
    std::vector<std::string> scopes;  ///< Of the operators that read it.
    bool is_trained = false;          ///< By default. Statistics and integers, among others, are not.
  };
  /// What text() and draw() show.
  struct View {
    std::vector<std::string> fetch;  ///< By default, outputs().
    GradientOptions backward;        ///< With losses, the backward pass too.
  };

  /// The net's parameters are its initializers and `parameters`. `examples` give the types of inputs that it does not
  /// declare. Throws if the net is not valid.
  explicit NetOutline(Net net, TensorMap parameters = {}, TensorMap examples = {});

  /// The blobs, other than parameters, that the net declares as inputs or may read before it writes them.
  std::vector<std::string> inputs() const;
  /// Those that it declares or, without any, those that it always writes and does not read afterwards.
  std::vector<std::string> outputs() const;
  /// In the order of their names.
  std::vector<Weight> parameters() const;

  /// All three, and the nest of operators, with the shapes that are known. It is for people, and may change.
  std::string text(const View& view = {}) const;
  /// Writes a `.dot` file or, by running Graphviz's `dot`, an `.svg` file.
  void draw(const std::string& path, const View& view = {}) const;

 private:
  Net net_;
  TensorMap parameters_;
  TensorMap examples_;
};

/// A type of operator that a net may hold, as `backflow ops` describes it.
struct OperatorSummary {
  std::string domain;
  std::string type;
  std::string doc;
  std::string inputs;  ///< How many: "2", "1 to 3" or "at least 1".
  std::string outputs;
  std::string arguments;  ///< Their names, separated by spaces.
  bool is_control_flow = false;
};

/// Control flow, and then Caffe2's operators, ONNX's, and the primitives.
std::vector<OperatorSummary> operator_summaries();

}  // namespace backflow
