#include "tests/onnx_ops/rows.h"

#include <numeric>
#include <sstream>

namespace backflow::test {
namespace {

// In the order of DType: float, double, char, short, word, int64, their unsigned forms, and bool.
constexpr std::string_view kTypes = "fdcswiCSWIb";

std::vector<std::string> parts(std::string_view text, char separator) {
  std::vector<std::string> list;
  std::istringstream stream{std::string(text)};
  for (std::string part; std::getline(stream >> std::ws, part, separator);) {
    list.push_back(part.substr(0, part.find_last_not_of(' ') + 1));
  }
  return list;
}

std::vector<int64_t> list_in_brackets(const std::string& text) {
  const size_t start = text.find('(') + 1;
  std::vector<int64_t> numbers;
  for (const std::string& word : parts(text.substr(start, text.find(')') - start), ',')) {
    numbers.push_back(std::stoll(word));
  }
  return numbers;
}

Tensor read_tensor(const std::string& text, unsigned seed) {
  const auto dtype = static_cast<DType>(kTypes.find(text[0]));
  const Shape shape(list_in_brackets(text));
  if (text.ends_with('~')) return random_tensor(shape, seed).cast(dtype);
  std::vector<double> values;
  for (const std::string& word : parts(text.substr(text.find(')') + 1), ' ')) values.push_back(std::stod(word));
  if (values.empty()) {
    values.resize(shape.size());
    std::iota(values.begin(), values.end(), 1);
  }
  return Tensor::from(shape, values).cast(dtype);
}

Argument read_argument(const std::string& text) {
  const std::string name = text.substr(0, text.find('='));
  const std::string value = text.substr(name.size() + 1);
  if (value == "()") return {name, Argument::Value()};
  if (value[0] == '(') return {name, list_in_brackets(value)};
  if (value.find('(') == 1) return {name, read_tensor(value, 0)};
  if (value.find_first_not_of("-0123456789") == std::string::npos) return {name, std::stoll(value)};
  if (value.find_first_not_of("-0123456789.") == std::string::npos && value[0] != '.') return {name, std::stof(value)};
  return {name, value};
}

}  // namespace

Row::Row(std::string_view text) : op{.domain = "onnx", .version = 27} {
  const size_t colon = text.find(':');
  const size_t arrow = text.find("=> ");
  outcome = text.substr(arrow + 3);
  const std::vector<std::string> head = parts(text.substr(0, colon), ' ');
  const std::vector<std::string> type = parts(head[0], '@');
  op.type = type[0];
  if (type.size() > 1) op.version = std::stoll(type[1]);
  for (size_t i = 1; i < head.size(); ++i) op.arguments.push_back(read_argument(head[i]));

  std::vector<int64_t> omitted;
  int64_t place = 0;
  for (const std::string& given : parts(text.substr(colon + 1, arrow - colon - 1), ';')) {
    const std::string name = "x" + std::to_string(place++);
    if (given == "_") {
      omitted.push_back(place - 1);
      continue;
    }
    op.inputs.push_back(name);
    inputs[name] = read_tensor(given, place);
    if (is_float(inputs[name].dtype())) float_inputs.push_back(name);
  }
  if (!omitted.empty()) op.arguments.emplace_back("omitted_inputs", omitted);
  for (size_t i = 0; i < parts(outcome, ';').size(); ++i) op.outputs.push_back("y" + std::to_string(i));
}

Net Row::net(bool with_constants) const {
  Net result;
  for (const auto& [name, tensor] : inputs) {
    if (!with_constants || is_float(tensor.dtype())) continue;
    result.add("Constant", {}, {name}, {{"value", tensor}}).domain = "backflow";
  }
  result.operators.push_back(op);
  return result;
}

std::vector<Tensor> Row::expected() const {
  std::vector<Tensor> tensors;
  for (const std::string& text : parts(outcome, ';')) tensors.push_back(read_tensor(text, 0));
  return tensors;
}

}  // namespace backflow::test
