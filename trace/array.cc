// The two handles, Array and Parameter, and the rules by which element types meet.
#include <backflow/array.h>

#include "ops/fitting.h"
#include "runtime/fail.h"
#include "trace/widening.h"

namespace backflow {

using detail::can_widen;
using detail::Inside;
using detail::Tracer;

namespace {

const Type& known_type(const detail::Traced& traced) {
  if (!traced.type.is_tensor()) fail("the element type and rank of this array are not known until the net runs");
  return traced.type;
}

bool fits(const Array& number, DType dtype) {
  if (number.is_traced() || dtype == DType::kBool) return false;
  const auto value = number.item<int64_t>();
  return number.tensor().cast(dtype).item<int64_t>() == value && (value >= 0 || dtype != DType::kUint64);
}

DType common_integer(const Arrays& operands, std::optional<DType> fixed) {
  const auto takes = [&](const Array& x) { return x.dtype() == fixed || (Inside::is_number(x) && fits(x, *fixed)); };
  if (fixed && std::ranges::all_of(operands, takes)) return *fixed;
  if (std::ranges::any_of(operands, [](const Array& x) { return x.dtype() == DType::kUint64; })) {
    fail("no element type holds both uint64 and the other operands; cast() one of them");
  }
  return DType::kInt64;
}

DType common_type(const Arrays& operands, bool to_float) {
  std::optional<DType> fixed_float;
  std::optional<DType> fixed_other;
  std::optional<DType> plain_float;
  for (const Array& x : operands) {
    const DType dtype = x.dtype();
    if (Inside::is_number(x)) {
      if (is_float(dtype) && plain_float != DType::kFloat64) plain_float = dtype;
    } else if (can_widen(x)) {
      plain_float = fixed_other = dtype;
    } else if (!is_float(dtype)) {
      fixed_other = dtype;
    } else if (std::exchange(fixed_float, dtype).value_or(dtype) != dtype) {
      fail("float32 and float64 arrays do not mix; cast() one of them");
    }
  }
  if (fixed_float) return *fixed_float;
  if (!plain_float && !to_float) return common_integer(operands, fixed_other);
  return fixed_other ? DType::kFloat32 : plain_float.value_or(DType::kFloat64);
}

// For a model whose element type only the running net will know.
Array cast_like(const Array& x, const Array& model) {
  const Array precise = can_widen(x) ? detail::recomputed_wide(x) : x;
  const Array result = detail::applied(kCastLike, {precise, detail::applied(kScalarLike, {model}, {{"value", 0}})});
  // Affine refuses integers, which would have cut off a fraction.
  return detail::is_typed(x) && !is_float(x.dtype()) ? result : detail::applied(kAffine, {result});
}

}  // namespace

Arrays detail::promoted(Arrays operands, bool to_float) {
  if (!std::ranges::all_of(operands, is_typed)) {
    const auto adapts = [](const Array& x) {
      return Inside::is_number(x) || can_widen(x) || (is_typed(x) && !is_float(x.dtype()));
    };
    const auto model = std::ranges::find_if_not(operands, adapts);
    for (Array& x : operands) {
      if (model != operands.end() && adapts(x)) x = cast_like(x, *model);
    }
    return operands;
  }
  const DType dtype = common_type(operands, to_float);
  const bool are_numbers = std::ranges::all_of(operands, Inside::is_number);
  const auto decides = [](const Array& x) { return is_float(x.dtype()) && !Inside::is_number(x) && !can_widen(x); };
  const bool by_default = dtype == DType::kFloat32 && !are_numbers && std::ranges::none_of(operands, decides);
  for (Array& x : operands) x = by_default ? float_by_default(x) : Inside::as_number(cast(x, dtype), are_numbers);
  return operands;
}

Array detail::adapted(const Array& x, const Array& model) {
  if (!Inside::is_number(x) && !can_widen(x)) return x;
  if (!is_typed(model)) return cast_like(x, model);
  const bool is_exact =
      is_float(model.dtype()) || x.dtype() == model.dtype() || (!is_float(x.dtype()) && fits(x, model.dtype()));
  return is_exact ? cast(x, model.dtype()) : x;
}

DType Array::dtype() const { return is_traced() ? known_type(*traced_).dtype : tensor_.dtype(); }

int Array::rank() const { return is_traced() ? known_type(*traced_).shape.rank() : tensor_.rank(); }

const Shape& Array::shape() const {
  if (!is_traced()) return tensor_.shape();
  if (!known_type(*traced_).is_static()) {
    fail("the shape of this {} is not known until the net runs; use size(axis), which stays traced", to_string(*this));
  }
  return traced_->type.shape;
}

const Tensor& Array::tensor() const {
  if (is_traced()) {
    fail("a {} has no elements until the net runs; return it from the traced function to read them", to_string(*this));
  }
  return tensor_;
}

Array::operator bool() const {
  if (is_traced()) {
    fail(
        "a {} cannot be a C++ bool, since its value is not known until the net runs. Use cond() in place of `if`, and "
        "while_loop() in place of `while`.",
        to_string(*this));
  }
  if (tensor_.size() != 1) fail("only one element can be a bool, not {}", describe(tensor_));
  return item<bool>();
}

Array Array::operator[](const Array& indices) const { return take(*this, indices); }

Array Array::without_gradient() const { return Inside::with_mark(*this, 'n'); }

Array Array::inference_only() const { return Inside::with_mark(*this, 'v'); }

std::string to_string(const Array& x) {
  if (!x.is_traced()) return to_string(x.tensor());
  return "traced " + (detail::is_typed(x) ? to_string(detail::type_of(x)) : "array");
}

Parameter::Parameter(std::string name, Tensor value, bool trained)
    : state_(std::make_shared<detail::ParameterState>()) {
  detail::refuse_in_trace("make a parameter");
  if (name.empty() || name.starts_with('%')) fail("a parameter cannot be called {}", quote(name));
  state_->name = std::move(name);
  state_->is_trained = trained;
  state_->value = std::move(value);
}

std::string Parameter::name() const {
  std::string path = state_->name;
  for (auto module = state_->owner.lock(); module != nullptr && !module->parent.expired();
       module = module->parent.lock()) {
    path.insert(0, module->name + '.');
  }
  return path;
}

Parameter::operator Array() const {
  Tracer* tracer = Tracer::current();
  if (tracer == nullptr) return state_->load();
  const detail::Capture& capture = tracer->capture(*this);
  const Type type = Type::tensor(capture.dtype, capture.shape);
  // The trainer leaves alone a blob that only StopGradient reads.
  if (!capture.is_trained && is_float(capture.dtype)) return stop_gradient(tracer->array(capture.blob, type));
  return tracer->array(tracer->snapshot(capture.blob), type);
}

Tensor Parameter::tensor() const {
  detail::refuse_in_trace("read the elements of a parameter");
  return state_->load();
}

void Parameter::set(const Array& value) const {
  const Tensor old = state_->load();
  Array fitted = detail::adapted(value, old);
  const Type type = detail::type_of(fitted);
  const auto agree = [](int64_t given, int64_t wanted) { return given == wanted || given == kUnknownDim; };
  if (type.is_tensor() && (type.dtype != old.dtype() || !std::ranges::equal(type.shape, old.shape(), agree))) {
    fail("the parameter {} is {}, so it cannot be set to {}", quote(name()), describe(old), to_string(type));
  }
  Tracer* tracer = Tracer::current();
  if (tracer == nullptr) return state_->store(fitted.tensor());
  if (!type.is_static()) {
    const Array dims = as_tensor(std::vector<int64_t>(old.shape().begin(), old.shape().end()));
    fitted = detail::applied(kExpectShape, {fitted, dims}, {{"role", name()}});
  }
  detail::Capture& capture = tracer->capture(*this);
  tracer->copy(tracer->blob_of(fitted), capture.blob);
  capture.is_written = true;
}

void Parameter::set_dtype(DType dtype) const {
  detail::refuse_in_trace("change the element type of a parameter");
  state_->store(state_->load().cast(dtype));
}

bool Parameter::is_trained() const { return state_->is_trained && is_float(state_->load().dtype()); }

void Parameter::set_trained(bool trained) const {
  detail::refuse_in_trace("freeze or thaw a parameter");
  state_->is_trained = trained;
}

}  // namespace backflow
