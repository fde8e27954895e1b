#include "controlflow/declared_types.h"

#include <algorithm>
#include <utility>

#include "controlflow/dataflow.h"
#include "controlflow/faults.h"
#include "runtime/fail.h"
#include "runtime/text.h"

namespace backflow {
namespace {

// "float32[batch, 3, ?]"
std::string describe_declared(const TensorType& type) {
  if (!type.shape) return std::string(to_string(type.dtype));
  std::string dims;
  for (int axis = 0; axis < type.shape->rank(); ++axis) {
    const int64_t dim = (*type.shape)[axis];
    const bool has_name = axis < std::ssize(type.dim_names) && !type.dim_names[axis].empty();
    dims += (axis == 0 ? "" : ", ") + (dim >= 0 ? std::to_string(dim) : has_name ? visible(type.dim_names[axis]) : "?");
  }
  return fmt::format("{}[{}]", to_string(type.dtype), dims);
}

bool fits(const Tensor& tensor, const TensorType& type) {
  if (tensor.dtype() != type.dtype) return false;
  const auto allows = [](int64_t declared, int64_t dim) { return declared < 0 || declared == dim; };
  return !type.shape || std::ranges::equal(*type.shape, tensor.shape(), allows);
}

}  // namespace

void check_declared_type(const Net& net, std::string_view input, const Blob& blob) {
  const auto declared = net.types.find(input);
  if (declared == net.types.end() || (blob.is_tensor() && fits(blob.tensor(), declared->second))) return;
  const std::string wanted = describe_declared(declared->second);
  if (!blob.is_set()) fail("the input {} was not fed. The model declares it as {}", quote(input), wanted);
  fail("the input {} is {}, but the model declares it as {}", quote(input), describe(blob), wanted);
}

void check_declared_types(const Net& net, const Workspace& workspace) {
  if (net.types.empty()) return;
  for (const std::string& input : free_inputs(net)) {
    const Blob* fed = workspace.find(input);
    const auto initializer = net.initializers.find(input);
    const Blob fallback = initializer == net.initializers.end() ? Blob() : initializer->second;
    in_file(net, [&] { check_declared_type(net, input, fed != nullptr ? *fed : fallback); });
  }
}

void narrow_to_declared_types(const Net& net, TensorMap& tensors) {
  for (auto& [name, tensor] : tensors) {
    const auto declared = net.types.find(name);
    if (declared == net.types.end()) continue;
    const DType wanted = declared->second.dtype;
    if (wanted == DType::kInt32 && tensor.dtype() == DType::kInt64) {
      for (const int64_t value : tensor.values<int64_t>()) {
        if (std::in_range<int32_t>(value)) continue;
        fail("the input {} holds {}, which does not fit the int32 that the model declares", quote(name), value);
      }
    } else if (wanted != DType::kFloat32 || tensor.dtype() != DType::kFloat64) {
      continue;
    }
    tensor = tensor.cast(wanted);
  }
}

}  // namespace backflow
