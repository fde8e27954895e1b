// The walk over a model's graphs and functions that writes a Net.
#pragma once

#include <backflow/net.h>

#include <deque>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "onnx/import/element_types.h"
#include "onnx/import/node_order.h"
#include "proto/onnx_tensors.h"

namespace backflow::onnx {

inline constexpr int64_t kNewestOpset = 27;

using Names = std::vector<std::string>;

struct Frame;

/// An attribute, and where it was written: its subgraph reads the values of that place.
struct Attribute {
  const pb::AttributeProto* proto;
  const Frame* frame;
};
using Attributes = std::map<std::string_view, Attribute>;

/// The main graph, a subgraph, or one call of a function.
struct Frame {
  /// The blob of a value, here or in an enclosing graph, or null. It is empty for an input that a call leaves out.
  const std::string* find(std::string_view value) const;

  const Frame* outer = nullptr;  ///< A function sees no outer values.
  int64_t opset = 0;
  const Attributes* passed = nullptr;  ///< By the call that it lies in.
  std::string scope;                   ///< For nodes that name none.
  std::unordered_map<std::string_view, std::string> blobs;
};

/// A node, in terms of blobs. Those that are left out are empty, and never last.
struct Call {
  const pb::NodeProto& node;
  int64_t opset;
  std::string scope;
  Names inputs;
  Names outputs;
  Attributes attributes;
};

/// Where in the file the values of initializers and Constant nodes lie.
struct Origins {
  std::unordered_map<std::string, const google::protobuf::Message*> by_blob;
  std::unordered_map<const google::protobuf::Message*, int64_t> uses;  ///< Of initializers and of all attributes.
};

/// Appends each tensor in the message, at any depth, whose data lies in another file.
void find_external(google::protobuf::Message& message, std::vector<pb::TensorProto*>& found);

class Reader {
 public:
  /// With kLayouts, the dense arrays of initializers and Constant nodes get a type and a shape, but no memory.
  enum class Weights : uint8_t { kValues, kLayouts };

  Reader(const pb::ModelProto& model, TensorStore& store, Weights weights = Weights::kValues)
      : model_(model), store_(store), weights_(weights) {}

  Net read();
  const Origins& origins() const { return origins_; }
  const Halves& halves() const { return foreign_.halves(); }

  /// A blob whose name starts so, and which nothing else in the model uses.
  std::string fresh(std::string_view start);
  /// The blob for a new value of the file.
  std::string claim(std::string_view value);
  /// `origin` is where the file holds it.
  void add_initializer(const std::string& blob, Tensor value, const google::protobuf::Message& origin);
  /// Notes that a blob has the element type of another.
  void type_like(const std::string& blob, const std::string& like) { foreign_.note_like(blob, like); }
  /// Appends the operators of a subgraph of `call` whose first inputs are in these blobs. Returns its outputs.
  Names read_subgraph(const Attribute& subgraph, const Names& inputs, const Call& call, Net& net);

 private:
  void survey();
  const pb::FunctionProto* function_of(const pb::NodeProto& node) const;

  void declare(const pb::ValueInfoProto& value);
  void read_inputs(Frame& frame);
  void read_initializers(const pb::GraphProto& graph, Frame& frame);
  void read_nodes(const Nodes& nodes, Frame& frame, Net& net);
  void read_node(const pb::NodeProto& node, const Frame& frame, Net& net);
  std::string scope_of(const pb::NodeProto& node, const Frame& frame) const;
  void expand(const pb::FunctionProto& function, const Call& call, Net& net);
  Operator operator_of(const Call& call);
  void settle_half_cast(Operator& op) const;
  Argument::Value value_of(const pb::AttributeProto& attribute, bool is_weight);
  Tensor read_weight(const pb::TensorProto& proto);
  Tensor read_weight(const pb::SparseTensorProto& proto) { return store_.read(proto); }

  const pb::ModelProto& model_;
  TensorStore& store_;
  Weights weights_;
  Net net_;
  NodeOrders orders_;
  Origins origins_;
  ForeignValues foreign_;
  std::map<std::array<std::string_view, 3>, const pb::FunctionProto*> functions_;  // by domain, name and overload
  std::deque<pb::FunctionProto> built_in_;  // Standard operators that are read as functions.
  std::vector<const pb::FunctionProto*> call_stack_;
  int depth_ = 0;
  int64_t expansion_ = 0;
  std::unordered_set<std::string_view> graph_values_;  // Of every graph outside functions.
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> numbers_;                   // The last that was put after each name.
  std::unordered_map<const pb::AttributeProto*, Tensor> tensors_;  // Calls of a function share them.
};

}  // namespace backflow::onnx
