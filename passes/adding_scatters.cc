#include "passes/adding_scatters.h"

#include <algorithm>

#include "ops/bags.h"
#include "ops/native/indexed.h"
#include "ops/settings.h"
#include "ops/slice.h"
#include "ops/type_rules.h"
#include "runtime/dispatch.h"
#include "runtime/tape.h"

namespace backflow {
namespace {

constexpr size_t kMostScatterOperands = 6;

// Adds `values` to the rows at `places`, with `total` seen as rows of that width. With `lengths`, each row of the
// values goes to so many places.
void add_at_places(Tensor& total, int64_t width, const Tensor& values, std::span<const int64_t> places,
                   const int64_t* lengths = nullptr) {
  if (values.size() == 0) return;
  dispatch(total.dtype(), [&]<class T>(T) {
    T* const table = total.mutable_data<T>();
    const T* row = values.data<T>();
    if constexpr (std::is_same_v<T, float>) {
      // These sum the rows of a place first, so that many small ones are not rounded away.
      const kernels::Indices list(places.data(), std::ssize(places));
      if (lengths == nullptr) return kernels::scatter_add_rows(width, 1, row, list, table);
      return kernels::scatter_add_bags(width, 1, row, list, {lengths, values.size() / width}, table);
    }
    for (size_t i = 0; i < places.size(); row += width) {
      for (const size_t end = i + (lengths == nullptr ? 1 : *lengths++); i < end; ++i) {
        T* const target = table + places[i] * width;
        std::transform(target, target + width, row, target, kWrappingAdd);
      }
    }
  });
}

// The indices as int64, in range and not negative. They stay valid until the thread's next call.
std::vector<int64_t>& checked_places(const Tensor& given, int64_t length, bool wrap) {
  thread_local std::vector<int64_t> places;
  const Tensor indices = given.cast(DType::kInt64);
  places.clear();
  for (const int64_t index : indices.values<int64_t>()) places.push_back(checked_index(index, length, wrap));
  return places;
}

void add_slices_at(Tensor& total, Args args, std::span<const Blob> in) {
  const auto [given_axis, wrap] = IndexSettings::of(args);
  const int axis = checked_axis(given_axis, total.rank());
  const Around dims(total.shape(), axis);
  std::vector<int64_t>& places = checked_places(in[1].tensor(), dims.length, wrap);
  const auto count = std::ssize(places);
  if (count == 1) {
    Strided box(total.shape());
    box.shape[axis] = 1;
    box.offset = places[0] * dims.inner;
    return add_strided(total, box, in[0].tensor());
  }
  if (in[0].tensor().size() == 0) return;
  for (int64_t i = 0; i < (dims.outer - 1) * count; ++i) places.push_back(places[i] + dims.length);
  add_at_places(total, dims.inner, in[0].tensor(), places);
}

void add_elements_at(Tensor& total, Args args, std::span<const Blob> in) {
  const auto [given_axis, wrap] = IndexSettings::of(args);
  const int axis = checked_axis(given_axis, total.rank());
  std::vector<int64_t>& places = checked_places(in[1].tensor(), total.shape()[axis], wrap);
  Strided part(total.shape());
  part.shape = in[1].tensor().shape();
  const int64_t stride = std::exchange(part.strides[axis], 0);
  auto place = places.begin();
  for_each_offset(part, [&](int64_t offset) {
    *place = offset + stride * *place;
    ++place;
  });
  add_at_places(total, 1, in[0].tensor(), places);
}

void add_bags_at(Tensor& total, Args /*args*/, std::span<const Blob> in) {
  const Tensor indices = in[1].tensor().cast(DType::kInt64), lengths = in[2].tensor().cast(DType::kInt64);
  const Around dims(total.shape(), 0);
  check_bags(dims.length, {indices.data<int64_t>(), indices.size()}, {lengths.data<int64_t>(), lengths.size()});
  add_at_places(total, dims.inner, in[0].tensor(), indices.values<int64_t>(), lengths.data<int64_t>());
}

void add_box_at(Tensor& total, Args /*args*/, std::span<const Blob> in) {
  SliceBounds bounds{};
  for (size_t i = 2; i < in.size(); ++i) bounds[i - 2] = &in[i].tensor();
  add_strided(total, slice_of(total.shape(), bounds), in[0].tensor());
}

Type type_by_rule(const Primitive& primitive, Args args, std::span<const Type* const> inputs) {
  Type result = Type::any();
  Inference inference(args, inputs, {&result, 1});
  primitive.infer(inference);
  return result;
}

template <const Primitive& Scatter>
void infer_adding(Inference& node) {
  std::vector<const Type*> operands;
  for (size_t i = 1; i < node.input_count(); ++i) operands.push_back(&node.input(i));
  Type term = Type::any();
  if (std::ranges::all_of(operands, &Type::is_tensor)) {
    term = type_by_rule(Scatter, node.args, operands);
    term.partial |= std::ranges::any_of(operands, &Type::partial);
  } else if (std::ranges::any_of(operands, [](const Type* type) { return type->kind == Type::Kind::kNothing; })) {
    term = Type::missing();
  }
  node.set(type_by_rule(kSum, node.args, std::array<const Type*, 2>{&node.input(0), &term}));
}

using AddOperands = void (*)(Tensor& total, Args, std::span<const Blob> operands);

// The type rules of the two nodes that it stands for do the checking, so it refuses what they would.
void apply_adding(const Primitive& scatter, AddOperands add, Args args, std::span<Blob> in, Blob& out) {
  out = std::move(in[0]);
  const std::span<const Blob> operands = in.subspan(1);
  if (std::ranges::any_of(operands, is_absent)) return;
  std::array<Type, kMostScatterOperands> types;
  std::array<const Type*, kMostScatterOperands> pointers{};
  for (size_t i = 0; i < operands.size(); ++i) pointers[i] = &(types[i] = Type::constant(operands[i].tensor()));
  const Type term = type_by_rule(scatter, args, std::span(pointers).first(operands.size()));
  Tensor total = is_absent(out) ? Tensor::zeros(term.dtype, term.shape) : out.tensor();
  out = Blob();  // With another owner, it would be copied.
  if (total.dtype() != term.dtype || total.shape() != term.shape) {
    const Type unlike = Type::of(total);
    type_by_rule(kSum, args, std::array{&unlike, &term});
  }
  add(total, args, operands);
  out = std::move(total);
}

template <const Primitive& Scatter, AddOperands Add>
constexpr Primitive adding(std::string_view name, Arity inputs) {
  return {.name = name,
          .inputs = inputs,
          .traits = kFallible,
          .infer = infer_adding<Scatter>,
          .apply = [](Args args, std::span<Blob> in, std::span<Blob> out) {
            apply_adding(Scatter, Add, args, in, out[0]);
          }};
}

constinit const Primitive kAddToSlices = adding<kScatterAdd, add_slices_at>("AddToSlices", 4);
constinit const Primitive kAddToElements = adding<kScatterAddElements, add_elements_at>("AddToElements", 4);
constinit const Primitive kAddToBags = adding<kScatterBags, add_bags_at>("AddToBags", 5);
constinit const Primitive kAddToBox = adding<kUnslice, add_box_at>("AddToBox", {5, 7});

struct Forms {
  const Primitive* scatter;
  const Primitive* adding;
};
constexpr std::array<Forms, 4> kScatterForms{{{&kScatterAdd, &kAddToSlices},
                                              {&kScatterAddElements, &kAddToElements},
                                              {&kScatterBags, &kAddToBags},
                                              {&kUnslice, &kAddToBox}}};

}  // namespace

const Primitive* adding_form(const Primitive& scatter) {
  const auto* const found = std::ranges::find(kScatterForms, &scatter, &Forms::scatter);
  return found == kScatterForms.end() ? nullptr : found->adding;
}

bool is_adding_scatter(const Primitive& primitive) {
  return std::ranges::find(kScatterForms, &primitive, &Forms::adding) != kScatterForms.end();
}

}  // namespace backflow
