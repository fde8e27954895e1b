#include <vector>

#include "graph/graph.h"
#include "graph/primitive.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

struct Spell {
  std::string operator()(std::monostate /*empty*/) const { return "[]"; }
  std::string operator()(int64_t number) const { return std::to_string(number); }
  std::string operator()(float number) const { return fmt::format("{}", number); }
  std::string operator()(const std::string& text) const { return quote(text); }
  std::string operator()(const Tensor& tensor) const { return to_string(tensor); }
  std::string operator()(const Net& /*subnet*/) const { return "net"; }
  template <class T>
  std::string operator()(const std::vector<T>& items) const {
    std::string text;
    for (const T& item : items) text += (text.empty() ? "" : ", ") + (*this)(item);
    return "[" + text + "]";
  }
};

class Printer {
 public:
  explicit Printer(const Graph& graph) : numbers_(graph.value_count(), -1) {}

  std::string print(const Block& top) {
    print_block(top, "");
    return text_ + "\n";
  }

 private:
  void print_block(const Block& block, const std::string& indent) {
    text_ += "(" + list(block.arguments) + ") {\n";
    const std::string inner = indent + "  ";
    for (const Node* node : block.nodes) {
      text_ += inner + list(node->outputs) + " = " + std::string(node->primitive->name);
      text_ += "(" + list(node->inputs) + ")";
      for (const Argument& argument : node->arguments) {
        text_ += " " + argument.name + "=" + std::visit(Spell{}, argument.value);
      }
      if (node->scope->parent != nullptr) text_ += " in " + node->scope->path();
      for (const Block* region : node->regions) {
        text_ += " ";
        print_block(*region, inner);
      }
      text_ += "\n";
    }
    text_ += inner + "yield " + list(block.results) + "\n" + indent + "}";
  }

  std::string list(ValueList values) {
    std::string text;
    for (const Value value : values) {
      int& number = numbers_[value->id];
      if (number < 0) number = next_++;
      text += (text.empty() ? "%" : ", %") + std::to_string(number);
    }
    return text;
  }

  std::vector<int> numbers_;
  int next_ = 0;
  std::string text_;
};

}  // namespace

std::string to_string(const Graph& graph) { return Printer(graph).print(graph.top()); }

}  // namespace backflow
