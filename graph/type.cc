#include "graph/type.h"

#include <algorithm>

#include "runtime/bounds.h"

namespace backflow {
namespace {

bool become_any(Type& type) {
  type = Type::any();
  return true;
}

bool widen_tensor(Type& type, const Type& other) {
  if (type.dtype != other.dtype || type.shape.rank() != other.shape.rank()) return become_any(type);
  bool changed = false;
  for (int axis = 0; axis < type.shape.rank(); ++axis) {
    if (type.shape[axis] != other.shape[axis] && type.shape[axis] != kUnknownDim) {
      type.shape[axis] = kUnknownDim;
      changed = true;
    }
  }
  if (type.value && !(other.value && *type.value == *other.value)) {
    type.value.reset();
    changed = true;
  }
  return changed;
}

bool widen_at(Type& type, const Type& other, int depth);

bool widen_tape(Type& type, const Type& other, int depth) {
  if (other.fields == nullptr || type.fields == other.fields) return false;
  if (type.fields == nullptr) {
    type.fields = other.fields;
    return true;
  }
  // A tape that is pushed onto itself would deepen for ever.
  if (type.fields->size() != other.fields->size() || depth > 2 * limit(Limit::kNesting)) return become_any(type);
  std::vector<Type> fields = *type.fields;
  bool changed = false;
  for (size_t i = 0; i < fields.size(); ++i) changed |= widen_at(fields[i], (*other.fields)[i], depth + 1);
  if (changed) type.fields = std::make_shared<const std::vector<Type>>(std::move(fields));
  return changed;
}

bool widen_at(Type& type, const Type& other, int depth) {
  if (type.kind == Type::Kind::kAny) return false;
  const bool partial = type.partial || other.partial;
  const bool became_partial = partial != type.partial;
  if (type.kind == Type::Kind::kNothing && other.kind != Type::Kind::kNothing) {
    type = other;
    type.partial = partial;
    return true;
  }
  type.partial = partial;
  if (other.kind == Type::Kind::kNothing) return became_partial;
  if (type.kind != other.kind) return become_any(type);
  return (type.is_tensor() ? widen_tensor(type, other) : widen_tape(type, other, depth)) || became_partial;
}

}  // namespace

Type Type::constant(const Tensor& value) {
  Type type = tensor(value.dtype(), value.shape());
  type.value = value;
  return type;
}

Type Type::of(const Blob& blob) {
  if (blob.is_tensor()) return tensor(blob.tensor().dtype(), blob.tensor().shape());
  return blob.kind() == Blob::Kind::kUnset || blob.kind() == Blob::Kind::kAbsent ? missing() : any();
}

bool Type::is_static() const { return is_tensor() && is_known(shape); }

bool widen(Type& type, const Type& other) { return widen_at(type, other, 0); }

bool is_known(const Shape& shape) { return std::find(shape.begin(), shape.end(), kUnknownDim) == shape.end(); }

int64_t product(const Shape& shape, int first, int last) {
  const Shape part(std::span(shape.begin() + first, shape.begin() + last));
  return is_known(part) ? part.size() : kUnknownDim;
}

std::string to_string(const Type& type) {
  if (type.kind == Type::Kind::kTape) return "a tape";
  if (!type.is_tensor()) return type.kind == Type::Kind::kAny ? "unknown" : "nothing";
  std::string dims;
  for (const int64_t dim : type.shape) {
    dims += (dims.empty() ? "" : ", ") + (dim == kUnknownDim ? "?" : std::to_string(dim));
  }
  return std::string(to_string(type.dtype)) + "[" + dims + "]";
}

}  // namespace backflow
