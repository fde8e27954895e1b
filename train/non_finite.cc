#include "train/non_finite.h"

#include <bit>
#include <cmath>
#include <limits>

#include "controlflow/dataflow.h"
#include "controlflow/faults.h"
#include "controlflow/interpreter.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// On the bits, and without leaving early, so that the compiler can use vectors.
template <class Bits, class T>
bool all_finite(std::span<const T> values) {
  constexpr auto kExponent = std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
  Bits spoilt = 0;
  for (const T value : values) spoilt |= (std::bit_cast<Bits>(value) & kExponent) == kExponent ? 1 : 0;
  return spoilt == 0;
}

// Follows values that are not finite from blob to blob. Many do no harm, such as the mask before a softmax, so the
// first in the net need not be the one to blame.
class Origins {
 public:
  struct Origin {
    const Operator* op = nullptr;  // Null for a blob that was so from the start.
    std::string blob;
    int64_t time = 0;
    bool is_inherited = false;
  };

  void before(const Operator& op, const TensorMap& read) {
    std::optional<Origin> earliest;
    for (const std::string& name : op.inputs) {
      const auto tensor = read.find(name);
      // A tape is not looked into: it counts if something that is not finite went into it.
      if (tensor == read.end() ? !of(name).is_inherited : is_finite(tensor->second)) continue;
      if (Origin origin = of(name); !earliest || origin.time < earliest->time) earliest = std::move(origin);
    }
    if (earliest) earliest->is_inherited = true;
    ++time_;
    for (const std::string& name : op.outputs) origins_[name] = earliest.value_or(Origin{&op, name, time_});
  }

  // Supposing that the blob is not finite.
  Origin of(const std::string& name) const {
    const auto found = origins_.find(name);
    return found == origins_.end() ? Origin{.blob = name} : found->second;
  }

 private:
  std::map<std::string, Origin> origins_;
  int64_t time_ = 0;
};

std::string in_words(const Origins::Origin& origin) {
  if (origin.op == nullptr) return fmt::format("{} holds NaN or infinity before any operator runs", quote(origin.blob));
  const Operator& op = *origin.op;
  return fmt::format("the first operator to give such a value is {}{}{}. Try a lower rate, or clipping", label(op),
                     op.line > 0 ? fmt::format(" (line {})", op.line) : "",
                     op.is_gradient ? ", in the backward pass" : "");
}

}  // namespace

bool is_finite(const Tensor& tensor) {
  if (tensor.dtype() == DType::kFloat32) return all_finite<uint32_t>(tensor.values<float>());
  return tensor.dtype() != DType::kFloat64 || all_finite<uint64_t>(tensor.values<double>());
}

void fail_with_origin(std::string_view what, const Differentiated& training, const std::vector<Loss>& losses,
                      const Workspace& workspace) {
  std::vector<std::string> suspects;
  for (const Loss& loss : losses) suspects.insert(suspects.end(), {loss.blob, loss.seed});
  for (const Gradient& gradient : training.gradients) suspects.push_back(gradient.name);
  for (std::string& name : state_blobs(training.net)) suspects.push_back(std::move(name));

  Workspace scratch(&workspace);
  Origins origins;
  interpret(training.net, scratch,
            {.before_operator = [&](const Operator& op, const TensorMap& read) { origins.before(op, read); }});
  for (const std::string& name : suspects) {
    const Blob* blob = scratch.find(name);
    if (blob == nullptr || !blob->is_tensor() || is_finite(blob->tensor())) continue;
    fail(Error::Kind::kNotFinite, "{}: {}.", what, in_words(origins.of(name)));
  }
  fail(Error::Kind::kNotFinite, "{}: a sum or the optimiser's step overflows. Try a lower rate, or clipping.", what);
}

}  // namespace backflow
