#include "ops/caffe2/shorthand.h"

#include <algorithm>
#include <cctype>

#include "runtime/fail.h"

namespace backflow::caffe2 {

DType data_type(Args args, std::string_view name) {
  struct Entry {
    int64_t number;
    std::string_view word;
    DType dtype;
  };
  static constexpr Entry kTypes[]{
      {1, "FLOAT", DType::kFloat32}, {2, "INT32", DType::kInt32},  {5, "BOOL", DType::kBool},
      {6, "UINT8", DType::kUint8},   {7, "INT8", DType::kInt8},    {8, "UINT16", DType::kUint16},
      {9, "INT16", DType::kInt16},   {10, "INT64", DType::kInt64}, {13, "DOUBLE", DType::kFloat64},
  };
  const Argument* argument = args.find(name);
  const std::string* word = argument != nullptr ? std::get_if<std::string>(&argument->value) : nullptr;
  const auto same_letter = [](unsigned char given, char upper) { return std::toupper(given) == upper; };
  for (const Entry& entry : kTypes) {
    if (word != nullptr ? std::equal(word->begin(), word->end(), entry.word.begin(), entry.word.end(), same_letter)
                        : args.integer(name) == entry.number) {
      return entry.dtype;
    }
  }
  std::string known;
  for (const Entry& entry : kTypes) known += fmt::format(" {} ({})", entry.word, entry.number);
  fail("the argument {} is {}, but the element types are:{}", quote(name),
       word != nullptr ? quote(*word) : std::to_string(args.integer(name)), known);
}

std::string_view storage_order(Args args) {
  const std::string_view order = args.text("order", "NCHW");
  if (order == "NCHW" || order == "nchw") return "NCHW";
  if (order == "NHWC" || order == "nhwc") return "NHWC";
  fail(R"(the argument "order" must be "NCHW" or "NHWC", not {})", quote(order));
}

Value distinct_axes(Graph& graph, std::span<const int64_t> axes) {
  std::vector<int64_t> sorted(axes.begin(), axes.end());
  std::sort(sorted.begin(), sorted.end());
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  return integers(graph, sorted);
}

Value lengths_up_to(Value extent, Value lengths) {
  const Value whole = cast(lengths, DType::kInt64);
  const Value raised = emit(kMax, {whole, scalar_like(whole, 0)});
  const Value nearest = cast_like(emit(kMin, {raised, extent}), lengths);
  return require(whole, equal(nearest, lengths), "each length must be a whole number from 0 to the size of its axis");
}

}  // namespace backflow::caffe2
