#include "onnx/import/write_back.h"

#include <backflow/io.h>

#include <filesystem>
#include <numeric>
#include <optional>

#include "onnx/import/import.h"
#include "onnx/import/model_edits.h"
#include "onnx/import/reader.h"
#include "ops/registry.h"
#include "proto/formats.h"
#include "proto/onnx_tensors.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/provenance.h"
#include "runtime/reserved.h"
#include "runtime/walk.h"

namespace backflow {
namespace {

// The value of a Constant that holds floats.
std::optional<Tensor> constant_floats(const Operator& op) {
  if (op.type != "Constant" || op.domain != kOnnxDomain || op.outputs.size() != 1 || op.arguments.size() != 1)
    return {};
  const Argument::Value& value = op.arguments[0].value;
  if (const auto* number = std::get_if<float>(&value)) return Tensor::scalar(*number);
  if (const auto* list = std::get_if<std::vector<float>>(&value)) return Tensor::from({std::ssize(*list)}, *list);
  const auto* tensor = std::get_if<Tensor>(&value);
  return tensor != nullptr && is_float(tensor->dtype()) ? std::optional(*tensor) : std::nullopt;
}

}  // namespace

TensorMap float_constants(const Net& net) {
  TensorMap constants;
  std::map<std::string_view, int> writes;
  for_each_operator(net, [&](const Operator& op) {
    for (const std::string& output : op.outputs) ++writes[output];
    if (const std::optional<Tensor> value = constant_floats(op)) constants[op.outputs[0]] = *value;
  });
  std::erase_if(constants, [&](const auto& entry) { return writes[entry.first] > 1; });
  return constants;
}

void promote_constants(Net& net, const std::vector<std::string>& names) {
  const TensorMap constants = float_constants(net);
  TensorMap promoted;
  for (const std::string& name : names) {
    const auto found = constants.find(name);
    if (found == constants.end()) fail("{} is not the output of a Constant that holds floats", quote(name));
    promoted.insert(*found);
  }
  std::vector<std::string> request{"promote"};
  for (const auto& [name, tensor] : promoted) request.push_back(name);
  change_on_request(net, request, [&] {
    erase_operators(net,
                    [&](const Operator& op) { return op.outputs.size() == 1 && promoted.contains(op.outputs[0]); });
  });
  for (const auto& [name, tensor] : promoted) net.initializers[name] = tensor;
}

void save_onnx_weights(const std::string& source, const TensorMap& weights, const std::string& path) {
  onnx::write_back(source, weights, path, onnx::kMostInlineBytes);
}

void save_onnx_for_inference(const std::string& source, const TensorMap& weights, const std::string& path) {
  onnx::write_back(source, weights, path, onnx::kMostInlineBytes, true);
}

namespace onnx {
namespace {

using proto::Message;

// The tensor of an initializer or of a Constant's attribute, if it has one of that kind.
pb::TensorProto* dense_in(Message& origin) {
  auto* attribute = dynamic_cast<pb::AttributeProto*>(&origin);
  return attribute != nullptr && attribute->has_t() ? attribute->mutable_t() : dynamic_cast<pb::TensorProto*>(&origin);
}

void replace(const Tensor& tensor, pb::SparseTensorProto& sparse, TensorStore& store) {
  std::vector<int64_t> places(tensor.size());
  std::iota(places.begin(), places.end(), 0);
  store.write(tensor.reshaped({tensor.size()}), *sparse.mutable_values());
  store.write(Tensor::from({tensor.size()}, places), *sparse.mutable_indices());
}

void replace(const Tensor& tensor, Message& origin, TensorStore& store) {
  if (pb::TensorProto* dense = dense_in(origin)) return store.write(tensor, *dense);
  if (auto* sparse = dynamic_cast<pb::SparseTensorProto*>(&origin)) return replace(tensor, *sparse, store);
  auto& attribute = dynamic_cast<pb::AttributeProto&>(origin);
  if (attribute.has_sparse_tensor()) return replace(tensor, *attribute.mutable_sparse_tensor(), store);
  if (tensor.rank() == 0) return attribute.set_f(tensor.item<float>());
  attribute.mutable_floats()->Assign(tensor.values<float>().begin(), tensor.values<float>().end());
}

void set_metadata(pb::ModelProto& model, const std::string& key, const Tensor& bytes) {
  auto& entries = *model.mutable_metadata_props();
  const auto old = std::find_if(entries.begin(), entries.end(), [&](const auto& entry) { return entry.key() == key; });
  pb::StringStringEntryProto& entry = old != entries.end() ? *old : *entries.Add();
  entry.set_key(key);
  entry.set_value(bytes.bytes(), bytes.byte_size());
}

void replace_weights(pb::ModelProto& model, TensorStore& store, const TensorMap& weights) {
  Reader reader(model, store, Reader::Weights::kLayouts);
  const Net net = reader.read();
  TensorMap old = float_constants(net);
  old.insert(net.initializers.begin(), net.initializers.end());
  // Each call of a function has its own blobs, but the file has one tensor for all.
  std::map<Message*, std::vector<const TensorMap::value_type*>> changes;
  for (const auto& weight : weights) {
    const auto& [name, tensor] = weight;
    if (name == kEncodingsBlob) {
      set_metadata(model, name, tensor);
      continue;
    }
    const auto found = old.find(name);
    if (found == old.end()) fail("the model has no initializer or float Constant {}", quote(name));
    if (tensor.dtype() != found->second.dtype() || tensor.shape() != found->second.shape()) {
      fail("{} is {} in the model, but its new value is {}", quote(name), describe(found->second), describe(tensor));
    }
    auto* origin = const_cast<Message*>(reader.origins().by_blob.at(name));  // It lies in `model`.
    const pb::TensorProto* dense = dense_in(*origin);
    if (!(dense != nullptr ? store.holds(*dense, tensor) : tensor == found->second)) changes[origin].push_back(&weight);
  }
  for (const auto& [origin, sharers] : changes) {
    const auto& [name, tensor] = *sharers.front();
    const auto alike = std::ranges::count(sharers, tensor, [](const auto* weight) { return weight->second; });
    if (alike != reader.origins().uses.at(origin)) {
      fail("{} cannot change alone: a local function uses the same value in other places", quote(name));
    }
    try {
      replace(tensor, *origin, store);
    } catch (const Error& error) {
      fail(error, "the model cannot hold the new {}: {}", quote(name), error.what());
    }
  }
}

// The data goes to a file that is new, since an older model may need any that exists.
void save_with_data_file(const pb::ModelProto& model, const TensorStore& store,
                         const std::vector<pb::TensorProto*>& tensors, const std::string& path) {
  std::string data_path = path + ".data";
  std::error_code ignored;
  for (int number = 2; exists(std::filesystem::symlink_status(data_path, ignored)); ++number) {
    data_path = fmt::format("{}.{}.data", path, number);
  }
  OutputFile data(data_path);
  size_t offset = 0;
  for (pb::TensorProto* tensor : tensors) {
    const ByteSource bytes = store.take_raw_data(*tensor);
    tensor->set_data_location(pb::TensorProto::EXTERNAL);
    const auto note = [&](const char* key, const std::string& value) {
      pb::StringStringEntryProto& entry = *tensor->add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    };
    note("location", std::filesystem::path(data_path).filename());
    note("offset", std::to_string(offset));
    note("length", std::to_string(bytes.size()));
    data.write(bytes);
    offset += bytes.size();
  }
  OutputFile file(path);
  const ByteSource bytes = store.print(model);
  proto::checked_size(bytes.size());
  file.write(bytes);
  data.commit();
  file.commit();
}

}  // namespace

void write_back(const std::string& source, const TensorMap& weights, const std::string& path, int64_t most_inline_bytes,
                bool for_inference) {
  pb::ModelProto model;
  std::vector<pb::TensorProto*> external;
  TensorStore store(source);
  const ByteSource bytes = ByteSource::of_file(source);
  in_file(source, [&] {
    if (!is_model(bytes.part(0, 16).text())) fail("the file is not an ONNX model");
    store.parse(bytes, model);
    store_aliases(model, weights);
    if (for_inference) set_evaluation_mode(model);
    find_external(model, external);
    replace_weights(model, store, weights);
    for (pb::TensorProto* tensor : external) store.bring_inside(*tensor);
  });
  if (!external.empty() && are_links_into_one_folder(source, path)) refuse_to_write_into_cache(path);
  const ByteSource whole = store.print(model);
  if (!external.empty() && std::cmp_greater(whole.size(), most_inline_bytes)) {
    return save_with_data_file(model, store, external, path);
  }
  proto::checked_size(whole.size());
  write_file(path, whole);
}

}  // namespace onnx
}  // namespace backflow
