#include "tests/small/scalar_programs.h"

#include <backflow/gradient.h>
#include <fmt/format.h>

#include <cmath>

#include "runtime/walk.h"
#include "tests/support/modes.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

// Sums of up to three terms have one order, whoever adds them.
const Names kReals{"a", "b", "c", "d"}, kVectors{"u", "v"}, kIntegers{"i", "j"}, kBools{"p", "q"};
constexpr int64_t kTableRows = 30;  // Too many elements for registers.

class ScalarGenerator {
 public:
  explicit ScalarGenerator(const Chooser& below) : below_(below) {}

  Net generate() {
    real_ = chance(4) ? DType::kFloat32 : DType::kFloat64;
    narrow_ =
        pick(std::array{DType::kInt8, DType::kUint8, DType::kInt16, DType::kUint16, DType::kInt32, DType::kUint32});
    is_wild_ = chance(2);
    Net net;
    const auto feed = [&](const std::string& name, const Shape& shape) {
      std::vector<double> values(shape.size());
      for (double& value : values) value = number();
      net.initializers[name] = Tensor::from(shape, values).cast(real_);
    };
    for (const std::string& name : kReals) feed(name, {});
    for (const std::string& name : kVectors) feed(name, {3});
    feed("m", {3, 3});
    feed("table", {kTableRows, 3});
    for (const std::string& name : kIntegers) net.initializers[name] = Tensor::scalar(whole());
    for (const std::string& name : kBools) net.initializers[name] = Tensor::scalar(chance(2));
    net.initializers["n"] = Tensor::scalar(whole()).cast(narrow_);
    add_loop(net, 0);
    // Every blob counts, and is mentioned.
    for (const auto& [name, tensor] : net.initializers) add(net, "Identity", {name}, name + "_end");
    return net;
  }

 private:
  bool chance(size_t one_in) { return below_(one_in) == 0; }
  template <class List>
  typename List::value_type pick(const List& list) {
    return list[below_(list.size())];
  }
  double number() {
    constexpr std::array<double, 12> kEdges{0, -0.0, 1, -1, 2, 0.5, INFINITY, -INFINITY, NAN, 1e300, 5e-324, -3e9};
    return is_wild_ && chance(3) ? pick(kEdges) : static_cast<double>(below_(255)) / 61 - 2;
  }
  int64_t whole() {
    constexpr std::array<int64_t, 6> kEdges{INT64_MIN, INT64_MAX, -1, 255, int64_t{1} << 31, -129};
    return is_wild_ && chance(4) ? pick(kEdges) : static_cast<int64_t>(below_(7)) - 2;
  }

  static std::string add(Net& net, const std::string& type, const Names& in, const std::string& out,
                         const Arguments& arguments = {}) {
    net.add(type, in, {out}, arguments).domain = "backflow";
    return out;
  }
  std::string constant(Net& net, const Tensor& value) {
    return add(net, "Constant", {}, fmt::format("k{}", ++constants_), {{"value", value}});
  }
  std::string list(Net& net, const std::vector<int64_t>& values) {
    return constant(net, Tensor::from({std::ssize(values)}, values));
  }
  std::string real(Net& net) { return chance(5) ? constant(net, Tensor::full(real_, {}, number())) : pick(kReals); }
  std::string integer(Net& net) { return chance(3) ? constant(net, Tensor::scalar(whole())) : pick(kIntegers); }
  // Nearly always in range.
  std::string index(Net& net, int64_t length) {
    if (chance(40)) return integer(net);
    return add(net, "Mod", {integer(net), constant(net, Tensor::scalar(length))}, "index", {{"floored", 1}});
  }
  static void cast(Net& net, const std::string& from, const std::string& to, DType dtype) {
    add(net, "Cast", {from}, to, {{"to", std::string(to_string(dtype))}});
  }

  void add_statements(Net& net, int depth, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const size_t kind = below_(depth < 4 ? 16 : 13);
      if (kind < 7) {
        add_real(net);
      } else if (kind < 10) {
        add_moving(net);
      } else if (kind < 13) {
        add_discrete(net);
      } else if (kind < 15) {
        const Net::Body body = [&](Net& branch) { add_statements(branch, depth + 1, below_(4)); };
        add(net, "Identity", {pick(kBools)}, "taken");
        net.add_if("taken", body, chance(2) ? body : Net::Body());
      } else {
        add_loop(net, depth);
      }
    }
  }

  void add_loop(Net& net, int depth) {
    const std::string trip = fmt::format("trip{}", depth), go = fmt::format("go{}", depth);
    add(net, "Constant", {}, trip, {{"value", Tensor::scalar(int64_t{0})}});
    const auto head = [&](Net& into) {
      if (chance(4)) add_statements(into, depth + 1, 1 + below_(2));
      add(into, "Less", {trip, constant(into, Tensor::scalar(static_cast<int64_t>(below_(4) + (depth == 0 ? 2 : 0))))},
          go);
      if (depth > 0 && chance(4)) add(into, "And", {go, pick(kBools)}, go);
    };
    net.add_while(go, head, [&](Net& into) {
      add_statements(into, depth + 1, (depth == 0 ? 4 : 1) + below_(6));
      add(into, "Add", {trip, constant(into, Tensor::scalar(int64_t{1}))}, trip);
      if (chance(2)) add(into, "Add", {"i", trip}, "i");
    });
  }

  void add_real(Net& net) {
    static const Names unary{"Neg",   "Abs",  "Sqrt", "Exp",     "Expm1",    "Log",      "Sin",
                             "Cos",   "Tanh", "Erf",  "Relu",    "Sign",     "Floor",    "Ceil",
                             "Round", "Atan", "Sinh", "Sigmoid", "Softplus", "NormalCdf"};
    static const Names binary{"Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Pow", "Mod"};
    const bool is_vector = chance(4);
    const std::string out = pick(is_vector ? kVectors : kReals), x = pick(is_vector ? kVectors : kReals);
    switch (below_(8)) {
      case 0:
      case 1:
        add(net, pick(unary), {x}, out);
        break;
      case 2:
        add(net, "Affine", {x}, out, {{"scale", chance(3) ? 1 : number()}, {"shift", chance(2) ? -0.0 : number()}});
        break;
      case 3:
        add(net, "Select", {x, real(net), pick(kBools)}, out);
        break;
      default:
        const std::string type = pick(binary), other = is_vector && chance(2) ? pick(kVectors) : real(net);
        add(net, type, chance(2) ? Names{x, other} : Names{other, x}, out);
    }
  }

  void add_moving(Net& net) {
    const std::string vector = pick(kVectors), other = pick(kVectors), scalar = pick(kReals);
    switch (below_(9)) {
      case 0:
        add(net, "Gather", {vector, index(net, 3)}, scalar, {{"wrap", 1}});
        break;
      case 1:
        add(net, "Gather", {"table", index(net, kTableRows)}, vector);
        break;
      case 2: {
        const std::string place = add(net, "Reshape", {index(net, kTableRows), list(net, {1})}, "place");
        add(net, "Scatter", {"table", add(net, "Reshape", {vector, list(net, {1, 3})}, "row"), place}, "table");
        break;
      }
      case 3:
        add(net, pick(Names{"ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"}), {vector}, scalar);
        break;
      case 4:
        add(net, "Slice", {vector, list(net, {1}), list(net, {3})}, "rest");
        add(net, "Concat", {"rest", add(net, "Reshape", {scalar, list(net, {1})}, "one")}, other, {{"axis", 0}});
        break;
      case 5:
        add(net, "Broadcast", {scalar, list(net, {3})}, vector);
        break;
      case 6:
        add(net, "Identity", {scalar}, "held");
        add(net, "Identity", {"a"}, scalar);
        add(net, "Identity", {"held"}, "a");
        break;
      case 7:
        add(net, "Transpose", {"m"}, "m");
        add(net, "Gather", {"m", index(net, 3)}, vector, {{"axis", static_cast<int>(below_(2))}});
        break;
      default:
        add(net, "Mul", {"m", vector}, "m");
    }
  }

  void add_discrete(Net& net) {
    const std::string flag = pick(kBools), count = pick(kIntegers);
    switch (below_(9)) {
      case 0:
      case 1:
        add(net, pick(Names{"Less", "LessEqual", "Equal"}), {pick(kReals), real(net)}, flag);
        break;
      case 2:
        add(net, pick(Names{"Less", "LessEqual", "Equal"}), {count, integer(net)}, flag);
        break;
      case 3:
        chance(2) ? add(net, "Not", {"p"}, flag) : add(net, pick(Names{"And", "Or"}), {"p", "q"}, flag);
        break;
      case 4:
        add(net, pick(Names{"Add", "Sub", "Mul", "Max", "Min", "BitwiseXor", "Add", "Mul", "Div", "Mod"}),
            {count, integer(net)}, pick(kIntegers));
        break;
      case 5:
        chance(2) ? cast(net, pick(kReals), count, DType::kInt64)
                  : cast(net, pick(Names{"i", "n", "p"}), pick(kReals), real_);
        break;
      case 6:
        cast(net, pick(Names{"a", "i", "q"}), "narrow", narrow_);
        add(net, pick(Names{"Add", "Sub", "Mul", "Min"}), {"n", "narrow"}, "n");
        break;
      case 7:
        cast(net, pick(Names{"b", "j", "n"}), flag, DType::kBool);
        break;
      default:
        add(net, pick(Names{"Neg", "Abs", "Relu", "Sign"}), {count}, count);
    }
  }

  const Chooser& below_;
  DType real_ = DType::kFloat64, narrow_ = DType::kInt32;
  bool is_wild_ = false;
  int constants_ = 0;
};

std::string three_ways(const Net& net, const Names& fetch, const Names& exact) {
  const Outcome bytecode = outcome_in(Mode::kBytecode, net, {}, fetch);
  if (const std::string gap = difference(outcome_in(Mode::kMachineCode, net, {}, fetch), bytecode); !gap.empty()) {
    return "machine code against bytecode: " + gap;
  }
  // A plan leaves out what nothing reads, so it may succeed where the interpreter fails, or fail later.
  Outcome expected = outcome_interpreted(net, {}, exact);
  if (!expected.error.empty() && bytecode.error.empty()) return {};
  if (!expected.error.empty() && expected.error != bytecode.error) expected = outcome_in(Mode::kOff, net, {}, fetch);
  const std::string gap = difference(bytecode, expected);
  return gap.empty() ? gap : "bytecode against the interpreter: " + gap;
}

}  // namespace

Net scalar_program(const Chooser& below) { return ScalarGenerator(below).generate(); }

std::string disagreement(const Net& program) {
  Names fetch;
  GradientOptions options;
  for (const auto& [name, tensor] : program.initializers) {
    fetch.push_back(name + "_end");
    if (!is_float(tensor.dtype())) continue;
    options.wrt.push_back(name);
    if (name < "c" || name == "u") options.losses.emplace_back(fetch.back());
  }
  Net net = program;
  Names exact = fetch;
  for (int order = 0;; ++order) {
    if (const std::string gap = three_ways(net, fetch, exact); !gap.empty())
      return fmt::format("order {}, {}", order, gap);
    if (order == 2) return {};
    const Differentiated derived = differentiate(net, options);
    net = derived.net;
    fetch.clear();
    options.losses.clear();
    for (const Gradient& gradient : derived.gradients) fetch.push_back(gradient.name);
    for (size_t i = 0; i < 2; ++i) options.losses.emplace_back(fetch[i]);
    // Plans add float32 terms two at a time, and add the gradients of reads in another order.
    const bool reads = any_operator(
        program, [](const Operator& op) { return op.type == "Gather" || op.type == "Slice" || op.type == "Scatter"; });
    exact = program.initializers.at("a").dtype() == DType::kFloat64 && !reads ? fetch : Names();
  }
}

}  // namespace backflow::test
