// ONNX models in protobuf's text format, and shorthand for their parts. Lists of names are separated by spaces, and
// "-" is a name that is left out.
#pragma once

#include <backflow/net.h>

#include <string>

namespace backflow::test {

using Text = std::string;

Text node(const Text& type, const Text& inputs, const Text& outputs, const Text& more = "");
/// `value` is a field of an AttributeProto: "i: 1".
Text attribute(const Text& name, const Text& value);
/// Fields for inputs and outputs without types, around the nodes.
Text graph(const Text& inputs, const Text& nodes, const Text& outputs);
Text subgraph(const Text& name, const Text& inputs, const Text& nodes, const Text& outputs);
/// A Constant that holds an int64 scalar.
Text integer(const Text& name, int64_t value);
/// A function of the domain "local", and a node that calls one.
Text function(const Text& name, const Text& inputs, const Text& nodes, const Text& outputs, const Text& more = "");
Text call(const Text& name, const Text& inputs, const Text& outputs, const Text& more = "");

/// The content of the file. `more` holds other fields of the ModelProto.
std::string model_bytes(const Text& main_graph, const Text& more = "", int opset = 18);
Net load_model(const Text& main_graph, const Text& more = "", int opset = 18);

}  // namespace backflow::test
