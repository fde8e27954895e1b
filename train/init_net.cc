// Weights as a net that makes them, spelt so that Caffe2 can run it too.
#include <cmath>

#include "ops/registry.h"
#include "runtime/reserved.h"
#include "train/model.h"

namespace backflow {
namespace {

// The loaders of weights pass over a blob of this prefix.

void add_fill(Net& net, const char* type, const std::string& blob, const Shape& shape, Argument::Value values) {
  net.add(type, {}, {blob},
          {{"shape", std::vector<int64_t>(shape.begin(), shape.end())}, {"values", std::move(values)}});
}

// Caffe2's arguments hold only float32. Three of those add up to a float64, unless it is beyond their range: then
// there are none.
std::vector<std::vector<float>> float32_terms(const Tensor& tensor) {
  std::vector<std::vector<float>> terms;
  std::vector<double> rest = tensor.to_vector<double>();
  while (terms.size() < 3) {
    std::vector<float>& term = terms.emplace_back();
    bool is_exact = true;
    for (double& value : rest) {
      if (std::isfinite(value) && std::abs(value) > std::numeric_limits<float>::max()) return {};
      term.push_back(static_cast<float>(value));
      // Adding -0 changes nothing, not even a -0.
      value = std::isfinite(value) && value != term.back() ? value - term.back() : -0.0;
      is_exact &= value == 0;
    }
    if (is_exact) return terms;
  }
  return {};
}

// Returns false if Caffe2 has no way to make the tensor.
bool add_fills(Net& net, const std::string& blob, const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const auto add_integers = [&](const char* type, const std::string& to) {
    add_fill(net, type, to, shape, tensor.to_vector<int64_t>());
    return true;
  };
  switch (tensor.dtype()) {
    case DType::kFloat32:
      add_fill(net, "GivenTensorFill", blob, shape, tensor.to_vector<float>());
      return true;
    case DType::kFloat64: {
      const std::vector<std::vector<float>> terms = float32_terms(tensor);
      for (size_t i = 0; i < terms.size(); ++i) {
        add_fill(net, "GivenTensorDoubleFill", i == 0 ? blob : reserved::kFillScratch, shape, terms[i]);
        if (i > 0) net.add("Add", {blob, reserved::kFillScratch}, {blob});
      }
      return !terms.empty();
    }
    case DType::kUint8: {
      const std::span<const uint8_t> bytes = tensor.values<uint8_t>();
      add_fill(net, "GivenTensorByteStringToUInt8Fill", blob, shape,
               std::vector{std::string(bytes.begin(), bytes.end())});
      return true;
    }
    case DType::kInt8:
    case DType::kUint16:
      add_integers("GivenTensorIntFill", reserved::kFillScratch);
      net.add("Cast", {reserved::kFillScratch}, {blob}, {{"to", tensor.dtype() == DType::kInt8 ? "int8" : "uint16"}});
      return true;
    case DType::kInt16:
      return add_integers("GivenTensorInt16Fill", blob);
    case DType::kInt32:
      return add_integers("GivenTensorIntFill", blob);
    case DType::kInt64:
      return add_integers("GivenTensorInt64Fill", blob);
    case DType::kBool:
      return add_integers("GivenTensorBoolFill", blob);
    default:
      return false;
  }
}

}  // namespace

Net init_net(const TensorMap& parameters) {
  Net net{.name = "init"};
  for (const auto& [name, tensor] : parameters) {
    if (!add_fills(net, name, tensor)) net.add("Constant", {}, {name}, {{"value", tensor}}).domain = kPrimitiveDomain;
  }
  return net;
}

}  // namespace backflow
