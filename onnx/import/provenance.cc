#include "onnx/import/provenance.h"

#include <algorithm>
#include <sstream>

#include "runtime/digest.h"
#include "runtime/provenance.h"

namespace backflow::onnx {
namespace {

using Entries = google::protobuf::RepeatedPtrField<pb::StringStringEntryProto>;

// What a file computes, without the values of its initializers, which training changes.
class FileDigest {
 public:
  FileDigest(const pb::ModelProto& model, const TensorStore& store) : store_(store) {
    add_all(model.opset_import());
    add(model.graph());
    add_all(model.functions());
  }

  std::string text() const { return digest_.text(); }

 private:
  template <class List>
  void add_all(const List& list) {
    digest_.add(int64_t{list.size()});
    for (const auto& item : list) add(item);
  }

  void add(const std::string& text) { digest_.add(text); }
  void add(const ByteSource& bytes) {
    digest_.add(static_cast<int64_t>(bytes.size()));
    bytes.pour([this](std::string_view part) { digest_.add_bytes(part.data(), part.size()); });
  }
  void add(const pb::ValueInfoProto& value) { add(value.name()); }
  void add(const pb::OperatorSetIdProto& opset) { add(fmt::format("{} {}", opset.domain(), opset.version())); }
  void add(const pb::AttributeProto& attribute) {
    if (!attribute.has_g()) return add(store_.print(attribute));
    add(attribute.name());
    add(attribute.g());
  }
  void add(const pb::NodeProto& node) {
    add(fmt::format("{} {} {}", node.domain(), node.op_type(), node.overload()));
    add_all(node.input());
    add_all(node.output());
    add_all(node.attribute());
  }
  void add(const pb::GraphProto& graph) {
    add_all(graph.input());
    add_all(graph.output());
    add_all(graph.node());
  }
  void add(const pb::FunctionProto& function) {
    add(fmt::format("{} {} {}", function.domain(), function.name(), function.overload()));
    add_all(function.opset_import());
    add_all(function.input());
    add_all(function.output());
    add_all(function.attribute_proto());
    add_all(function.node());
  }

  const TensorStore& store_;
  Digest digest_;
};

std::string entry(const Entries& entries, std::string_view key) {
  const auto found = std::find_if(entries.begin(), entries.end(), [&](const auto& one) { return one.key() == key; });
  return found == entries.end() ? "" : found->value();
}

std::vector<std::string> texts_in_quotes(const std::string& text) {
  std::vector<std::string> found;
  std::istringstream stream(text);
  for (std::string outside, inside; std::getline(stream, outside, '\'') && std::getline(stream, inside, '\'');) {
    found.push_back(inside);
  }
  return found;
}

// By name, whether a module's tensor is a parameter. A line reads "p_fc_bias: PARAMETER target='fc.bias'".
std::map<std::string, bool> read_signature(const pb::GraphProto& graph) {
  std::map<std::string, bool> is_parameter;
  std::istringstream lines(entry(graph.metadata_props(), "pkg.torch.export.ExportedProgram.graph_signature"));
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string> target = texts_in_quotes(line);
    if (!target.empty()) is_parameter.emplace(target[0], line.find(": PARAMETER ") != std::string::npos);
  }
  return is_parameter;
}

// PyTorch's newer exporter lists the module's tensors, and says which of them it folded into each initializer.
void read_pytorch_notes(const pb::GraphProto& graph, detail::Provenance& provenance) {
  const std::map<std::string, bool> is_parameter = read_signature(graph);
  if (is_parameter.empty()) return;
  std::map<std::string, std::vector<std::string>> folded;
  for (const auto* values : {&graph.value_info(), &graph.input()}) {
    for (const pb::ValueInfoProto& value : *values) {
      folded[value.name()] = texts_in_quotes(entry(value.metadata_props(), "pkg.onnxscript.optimizer.folded_from"));
    }
  }
  std::set<std::string> found;
  for (const pb::TensorProto& tensor : graph.initializer()) {
    std::vector<std::string> sources = folded[tensor.name()];
    sources.push_back(tensor.name());
    std::erase_if(sources, [&](const std::string& name) { return !is_parameter.contains(name); });
    found.insert(sources.begin(), sources.end());
    if (!sources.empty() && std::ranges::none_of(sources, [&](const auto& name) { return is_parameter.at(name); })) {
      provenance.buffers.insert(tensor.name());
    }
  }
  for (const auto& [name, is_learned] : is_parameter) {
    if (is_learned && !found.contains(name)) provenance.lost_parameters.push_back(name);
  }
}

}  // namespace

void note_provenance(const pb::ModelProto& model, const TensorStore& store, const Halves& halves, Net& net) {
  detail::Provenance provenance{.given = FileDigest(model, store).text(), .made = digest_of(net), .halves = halves};
  read_pytorch_notes(model.graph(), provenance);
  net.provenance = std::make_shared<const detail::Provenance>(std::move(provenance));
}

}  // namespace backflow::onnx
