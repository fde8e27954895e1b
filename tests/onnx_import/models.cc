#include "tests/onnx_import/models.h"

#include <backflow/io.h>

#include <sstream>

#include "proto/formats.h"
#include "proto/onnx.pb.h"
#include "runtime/fail.h"
#include "tests/support/scratch.h"

namespace backflow::test {
namespace {

Text each(const Text& names, const char* before, const char* after = "") {
  std::istringstream words(names);
  Text text;
  for (Text name; words >> name;) text += fmt::format("{} '{}' {} ", before, name == "-" ? "" : name, after);
  return text;
}

}  // namespace

Text node(const Text& type, const Text& inputs, const Text& outputs, const Text& more) {
  return fmt::format("node {{ op_type: '{}' {} {} {} }}\n", type, each(inputs, "input:"), each(outputs, "output:"),
                     more);
}

Text attribute(const Text& name, const Text& value) {
  return fmt::format("attribute {{ name: '{}' {} }} ", name, value);
}

Text graph(const Text& inputs, const Text& nodes, const Text& outputs) {
  return each(inputs, "input { name:", "}") + nodes + each(outputs, "output { name:", "}");
}

Text subgraph(const Text& name, const Text& inputs, const Text& nodes, const Text& outputs) {
  return attribute(name, "g { " + graph(inputs, nodes, outputs) + "}");
}

Text integer(const Text& name, int64_t value) {
  return node("Constant", "", name, attribute("value_int", fmt::format("i: {}", value)));
}

Text function(const Text& name, const Text& inputs, const Text& nodes, const Text& outputs, const Text& more) {
  return fmt::format("functions {{ domain: 'local' name: '{}' {} {} {} {} }}\n", name, each(inputs, "input:"), nodes,
                     each(outputs, "output:"), more);
}

Text call(const Text& name, const Text& inputs, const Text& outputs, const Text& more) {
  return node(name, inputs, outputs, "domain: 'local' " + more);
}

std::string model_bytes(const Text& main_graph, const Text& more, int opset) {
  const Text text =
      fmt::format("ir_version: 10 opset_import {{ version: {} }} graph {{ {} }} {}", opset, main_graph, more);
  onnx::pb::ModelProto model;
  if (const auto error = proto::parse_text(text, model)) throw std::invalid_argument(error->message + "\n" + text);
  return proto::print_binary(model);
}

Net load_model(const Text& main_graph, const Text& more, int opset) {
  const Scratch scratch;
  return load_net(scratch.write("model.onnx", model_bytes(main_graph, more, opset)));
}

}  // namespace backflow::test
