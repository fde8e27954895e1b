#include "tests/gradient/random_nets.h"

#include <algorithm>
#include <map>
#include <random>

#include "tests/support/nets.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kWidth = 8;  // Weights of 64 elements are too large to be folded.
// Some names are those that the gradient builder would like for itself.
const Names kMatrices{"x", "y", "x_grad", "tape", "_t0"};
const Names kWeights{"w", "w_grad"};

template <class Visit>
void for_each_name(Net& net, const Visit& visit) {
  for (Operator& op : net.operators) {
    for (std::string& name : op.inputs) visit(name);
    for (std::string& name : op.outputs) visit(name);
    for (Argument& argument : op.arguments) {
      if (op.type != "Do" && argument.net() != nullptr) for_each_name(*argument.net(), visit);
    }
  }
}

// Braced lists are evaluated in order and function arguments are not, so no call draws in two of its arguments.
class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {}

  RandomProgram generate() {
    for (const std::string& name : kMatrices) feed(name, {2, kWidth});
    for (const std::string& name : kWeights) feed(name, {kWidth, kWidth}, 0.5);
    feed("seed", {2, kWidth});
    feed("bias", {kWidth});
    feed("table", {12, kWidth});
    feed("rows", {1, kWidth});
    feed("total", {});
    feed("spread", {2, 1});
    inputs_["ids"] = ints({below(12), below(12)});
    inputs_["twice"] = ints({3, 3});
    inputs_["bag"] = ints({1, 7, 1});
    inputs_["lengths"] = Tensor::from<int32_t>({2}, {2, 1});
    inputs_["labels"] = Tensor::from<int32_t>({2}, {5, 0});
    inputs_["rate"] = Tensor::scalar(0.01F);
    for (int n = 0; n < 4; ++n) inputs_["n" + std::to_string(n)] = Tensor::scalar(n - 0.25F);
    in_play_ = 2 + below(4);

    RandomProgram program{.inputs = inputs_};
    add_statements(program.net, 0, 2 + below(4));
    program.options.losses = {{"x", chance(2) ? "seed" : ""}};
    for (const char* name : {"y", "total", "rows", "x_grad", "spread"}) {
      if (chance(2)) program.options.losses.emplace_back(name);
    }
    for (const char* name : {"w", "table", "x", "w_grad", "y", "bias", "rows", "x_grad", "tape", "total", "spread"}) {
      if (!chance(4)) program.options.wrt.emplace_back(name);
    }
    return program;
  }

 private:
  int below(size_t bound) { return static_cast<int>(random_() % bound); }
  bool chance(int one_in) { return below(one_in) == 0; }
  std::string pick(const Names& names) { return names[below(names.size())]; }
  std::string matrix() { return kMatrices[below(in_play_)]; }
  void feed(const std::string& name, const Shape& shape, double bound = 1) {
    inputs_[name] = random_tensor(shape, random_(), -bound, bound);
  }

  static void fill(Net& net, const std::string& name, double value) {
    net.add("ConstantFill", {}, {name}, {{"shape", std::vector<int64_t>()}, {"value", value}});
  }

  void add_statements(Net& net, int depth, int count) {
    for (int i = 0; i < count; ++i) {
      const int kind = depth < 3 ? below(6 + 3 * depth) : -1;
      if (kind == 0 || kind == 1) {
        add_branch(net, depth);
      } else if (kind == 2 || kind == 3) {
        add_loop(net, depth);
      } else {
        add_arithmetic(net);
      }
    }
  }

  void add_body(Net& net, int depth) {
    if (!chance(5)) return add_statements(net, depth, below(4));
    // A Do, inside which each shared blob goes by the name of another, and all else is local.
    Net body;
    add_statements(body, depth, 1 + below(3));
    Names outer;
    for_each_name(body, [&](const std::string& name) {
      if (inputs_.contains(name) && std::count(outer.begin(), outer.end(), name) == 0) outer.push_back(name);
    });
    Names inner;
    std::vector<int64_t> places;
    std::map<std::string, std::string> renamed;
    for (size_t i = 0; i < outer.size(); ++i) {
      inner.push_back(renamed[outer[i]] = outer[(i + 1) % outer.size()]);
      places.push_back(static_cast<int64_t>(i));
    }
    for_each_name(body, [&](std::string& name) { name = renamed.contains(name) ? renamed[name] : name; });
    outer.emplace_back("scope");
    net.add("CreateScope", {}, {"scope"});
    net.add("Do", outer, outer,
            {{"net", body}, {"inner_blobs", inner}, {"outer_blobs_idx", places}, {"copy_external_blobs", below(2)}});
  }

  void add_branch(Net& net, int depth) {
    const bool is_one_sided = chance(4);
    const std::string condition = is_one_sided ? "c" + std::to_string(depth) : "c";  // which inner ones overwrite
    const std::string one_sided = "only" + std::to_string(depth);
    if (chance(5)) {
      fill(net, "sum", below(2) - 0.5);
    } else {
      net.add("SumElements", {matrix()}, {"sum"});
    }
    fill(net, "bar", 0.125);
    net.add("LT", {"sum", "bar"}, {condition});
    const Net::Body body = [&](Net& branch) { add_body(branch, depth + 1); };
    const auto then_body = [&](Net& branch) {
      if (is_one_sided) branch.add("Sin", {matrix()}, {one_sided});
      body(branch);
    };
    net.add_if(condition, then_body, chance(3) ? Net::Body() : body);
    if (!is_one_sided) return;
    add_arithmetic(net);
    const std::string target = matrix();
    net.add_if(condition, [&](Net& branch) { branch.add("Mul", {target, one_sided}, {target}); });
  }

  void add_loop(Net& net, int depth) {
    const std::string counter = "i" + std::to_string(depth);
    const std::string condition = pick({"c", "go"});
    const int trips = below(depth == 0 ? 4 : 3);
    const std::string limit = chance(3) ? "limit" + std::to_string(depth) : "n" + std::to_string(trips);
    if (!inputs_.contains(limit)) fill(net, limit, trips - 0.25);
    fill(net, counter, 0);
    const auto test = [&](Net& into) { into.add("LT", {counter, limit}, {condition}); };
    const bool has_cond_net = !chance(3);
    const auto head = [&](Net& into) {
      if (chance(2)) add_body(into, depth + 1);
      test(into);
    };
    const auto body = [&](Net& into) {
      add_body(into, depth + 1);
      if (chance(2)) add_arithmetic(into);
      if (chance(2)) {
        fill(into, "stride", 1);
      } else {
        into.add("SumElements", {matrix()}, {"stride"});
        into.add("Cos", {"stride"}, {"stride"});
        into.add("Scale", {"stride"}, {"stride"}, {{"scale", 0.5}});
        into.add("Exp", {"stride"}, {"stride"});
      }
      into.add("Add", {counter, "stride"}, {counter});
      if (!has_cond_net) test(into);
    };
    if (has_cond_net) {
      net.add_while(condition, head, body);
    } else {
      test(net);
      net.add_while(condition, body);
    }
    if (chance(4)) net.add("Add", {"total", counter}, {"total"});
  }

  void add_arithmetic(Net& net) {
    const std::string a = matrix();
    const std::string b = matrix();
    const std::string out = chance(2) ? a : matrix();
    const std::string w = pick(kWeights);
    const std::string ids = pick({"ids", "ids", "twice"});
    const std::string squash = pick({"Tanh", "Sin", "Sigmoid", "Relu", "Softmax", "Softsign"});
    const Arguments broadcast{{"broadcast", 1}};
    const auto add = [&](const std::string& type, const Names& in, const Names& to, const Arguments& arguments = {}) {
      net.add(type, in, to, arguments);
    };
    switch (below(33)) {
      case 0:
        return add(squash, {a}, {out});
      case 1:
        return add(pick({"Add", "Sub", "Mul", "Sum"}), {a, b}, {out});
      case 2:
        return add("Sum", {a, b, a}, {out});
      case 3:
        return add(pick({"Copy", "StopGradient", "Negative"}), {b}, {out});
      case 4:
        add("Copy", {a}, {"t"});
        add("Copy", {b}, {a});
        return add("Copy", {"t"}, {b});
      case 5:
      case 6:
        add("FC", {a, w, "bias"}, {"t"});
        return add(squash, {"t"}, {out});
      case 7:
        return add("MatMul", {a, w}, {out}, {{"trans_b", below(2)}});
      case 8:
        add("MatMul", {a, w}, {"t"});
        add("Add", {"t", b}, {"t"});
        return add(squash, {"t"}, {out});
      case 9:
        return add("Gather", {"table", ids}, {out});
      case 10:
        add("Gather", {chance(3) ? w : "table", "twice"}, {"t"});
        return add("Mul", {a, "t"}, {out});
      case 11:
        add("Split", {a}, {"t", "u"}, {{"axis", 1}});
        return add("Concat", {"u", pick({"t", "u"})}, {out, "sizes"}, {{"axis", 1}});
      case 12:
        return add("Dropout", {a}, chance(2) ? Names{out, "mask"} : Names{out}, {{"ratio", 0.25}, {"is_test", 0}});
      case 13:
        return add("Concat", {"rows", a}, {"rows", "sizes"}, {{"axis", 0}});
      case 14:
        add("ReduceFrontMean", {"rows"}, {"t"});
        return add(pick({"Add", "Mul"}), {a, "t"}, {out}, broadcast);
      case 15:
        add("FC", {chance(2) ? a : "rows", w, "bias"}, {"rows"});
        return add(squash, {"rows"}, {"rows"});
      case 16:
        add("SumElements", {a}, {"t"}, {{"average", 1}});
        return add(pick({"Add", "Mul"}), {"total", "t"}, {"total"});
      case 17:
        return add("Mul", {a, pick({"total", "bias"})}, {out}, broadcast);
      case 18:
        return add("ConstantFill", {a}, {out}, {{"value", 0.5}});
      case 19:
        add("Transpose", {a}, {"t"});
        add("MatMul", {"t", b}, {"t"});
        add("Scale", {"t"}, {"t"}, {{"scale", 0.25}});
        return chance(2) ? add("MatMul", {a, "t"}, {out}) : add("Add", {w, "t"}, {w});
      case 20:
        return add("SparseLengthsSum", {chance(3) ? w : "table", "bag", "lengths"}, {out});
      case 21:
        add("SoftmaxWithLoss", {a, "labels"}, {chance(2) ? "t" : out, "u"});
        return add("Add", {"total", "u"}, {"total"});
      case 22:
        add("Reshape", {a}, {"t", "sizes"}, {{"shape", {kWidth, 2}}});
        return add("Transpose", {"t"}, {out});
      case 23:  // an index that changes from trip to trip
        add("Add", {"ids", "twice"}, {"ids"});
        add("Mod", {"ids"}, {"ids"}, {{"divisor", 11}});
        add("Gather", {"table", "ids"}, {"t"});
        return add("Add", {a, "t"}, {out});
      case 24:
        return add("Split", {a}, {"rows", "t"}, {{"axis", 0}});
      case 25:
        add("FC", {a, w, "bias"}, {out});
        return add("Sum", {out, b}, {out});
      case 26:
        return chance(2) ? add("ReduceFrontMean", {a}, {"bias"}) : add("Copy", {w}, {pick(kWeights)});
      case 27:  // of any rank, and always broadcast to a matrix
        return add(pick({"Copy", "Sin"}), {pick({"total", "bias", a})}, {"spread"});
      case 28:
        return add(pick({"Add", "Mul"}), {"spread", a}, {chance(4) ? "spread" : out});
      case 29:
        add("Cast", {a}, {out}, {{"to", 13}});
        add("Sin", {out}, {out});
        return add("Cast", {out}, {out}, {{"to", 1}});
      case 30:
        add("Split", {a}, {"t", "t"}, {{"axis", 1}});
        return add("Concat", {"t", "t"}, {out, "sizes"}, {{"axis", 1}});
      case 31:
        add("UniformFill", {}, {"t"}, {{"shape", {2, kWidth}}});
        add("Mul", {a, "t"}, {"t"});
        return add("LayerNorm", {"t"}, {out, "t", "u"}, {{"epsilon", 0.5}});
      default:
        return chance(3) ? add("Sin", {w}, {pick(kWeights)}) : add("Mul", {a, b}, {out});
    }
  }

  std::mt19937 random_;
  TensorMap inputs_;
  int in_play_ = 0;  // Fewer matrices clash more often.
};

// Tries each smaller form of `part`, which lies inside `whole`, and keeps those that fail.
bool shrink_part(Net& part, const Net& whole, const std::function<bool(const Net&)>& fails) {
  bool changed = false;
  auto& ops = part.operators;
  for (size_t i = ops.size(); i-- > 0;) {
    const std::vector<Operator> before = ops;
    std::vector<std::vector<Operator>> replacements(1);
    for (const Argument& argument : before[i].arguments) {
      if (argument.net() != nullptr) replacements.push_back(argument.net()->operators);
    }
    const bool replaced = std::any_of(replacements.begin(), replacements.end(), [&](const auto& replacement) {
      ops = before;
      ops.insert(ops.erase(ops.begin() + i), replacement.begin(), replacement.end());
      return fails(whole);
    });
    changed |= replaced;
    if (replaced) continue;
    ops = before;
    for (Argument& argument : ops[i].arguments) {
      if (argument.net() != nullptr) changed |= shrink_part(*argument.net(), whole, fails);
    }
  }
  return changed;
}

}  // namespace

RandomProgram random_program(unsigned seed) { return Generator(seed).generate(); }

Net shrink(Net net, const std::function<bool(const Net&)>& fails) {
  while (shrink_part(net, net, fails)) {
  }
  return net;
}

}  // namespace backflow::test
