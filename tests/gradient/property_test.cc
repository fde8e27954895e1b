// BACKFLOW_SEEDS=5000 asks for more programs, and BACKFLOW_FIRST_SEED for others.
#include <backflow/train.h>
#include <fmt/format.h>

#include <backflow/io.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/inline_do.h"
#include "controlflow/interpreter.h"
#include "controlflow/writer.h"
#include "exec/plan.h"
#include "tests/gradient/random_nets.h"
#include "tests/support/modes.h"
#include "tests/support/nets.h"

namespace backflow::test {
namespace {

using Names = std::vector<std::string>;

// The program says nothing: it is invalid or endless, or rounding may decide its results.
struct Unsuitable {};

double largest(const Tensor& tensor) {
  double most = 0;
  for (const double value : tensor.to_vector<double>()) most = std::max(most, std::abs(value));
  return most;
}

// Sums cancel, so the error of an element goes with the size of the whole tensor.
Tensor in_units_of(double size, Tensor tensor) {
  if (tensor.dtype() != DType::kFloat32) return tensor;
  for (float& value : std::span(tensor.mutable_data<float>(), tensor.size())) value /= static_cast<float>(size);
  return tensor;
}

void run_reference(const Net& net, Workspace& workspace) {
  int budget = 20000;
  const auto watch = [&](const Operator& op, const TensorMap& read) {
    if (--budget < 0) throw Unsuitable();
    if (!op.domain.empty() || !std::ranges::all_of(op.inputs, [&](auto& name) { return read.contains(name); })) return;
    for (const auto& [name, tensor] : read) {
      if (is_float(tensor.dtype()) && op.name != "penalty" && largest(tensor) > 30) throw Unsuitable();
    }
    if (op.type != "LT" && op.type != "Relu") return;
    for (const double value : read.at(op.inputs[0]).to_vector<double>()) {
      if (op.type == "Relu" ? value != 0 && std::abs(value) < 1e-5
                            : std::abs(value - read.at(op.inputs[1]).item<double>()) < 1e-3) {
        throw Unsuitable();
      }
    }
  };
  interpret(net, workspace, {.before_operator = watch});
}

Tensor in_float64(const Net& net, const TensorMap& inputs, int runs, const std::string& name) {
  Workspace workspace;
  for (const auto& [blob, tensor] : inputs) {
    workspace.set(blob, is_float(tensor.dtype()) ? tensor.cast(DType::kFloat64) : tensor);
  }
  for (int i = 0; i < runs; ++i) interpret(net, workspace, {.all_float64 = true});
  return workspace.tensor(name);
}

// Runs `planned` compiled in each mode and `net` interpreted, twice each, and compares the fetches and the state.
void compare_runs(const Net& net, const Net& planned, const TensorMap& inputs, const Names& names) {
  PlanSource source{.net = planned, .stores = names, .fetch_count = names.size()};
  inline_do(source.net);
  const Names state = state_blobs(planned);
  std::vector<Type> types;
  for (const auto& [name, tensor] : inputs) {
    source.inputs.push_back(name);
    types.push_back(Type::of(Blob(tensor)));
  }
  for (const std::string& name : state) {
    const bool is_kept = inputs.contains(name) || name.starts_with("backflow/optimizer/");
    if (is_kept && std::ranges::count(names, name) == 0) source.stores.push_back(name);
  }
  const Plan verified(source, types, verify);

  std::vector<Program> programs;
  std::array<Workspace, kModes.size()> actual{Workspace(), Workspace(), Workspace()};
  for (Workspace& workspace : actual) {
    programs.push_back(compile(planned, {.fetch = names, .threads = 1}));
    for (auto [name, tensor] : inputs) {
      tensor.mutable_bytes();  // Only a sole owner is updated in place.
      workspace.set(name, std::move(tensor));
    }
  }
  Workspace expected;
  expected.set(inputs);
  for (int runs = 1; runs <= 2; ++runs) {
    run_reference(net, expected);
    for (size_t i = 0; i < kModes.size(); ++i) {
      const WithMode chosen(kModes[i]);
      programs[i].run(actual[i]);
      for (const std::string& name : source.stores) {
        const Tensor& wanted = expected.tensor(name);
        const double size = 1 + largest(wanted);
        const std::string place = fmt::format("run {} as {}, '{}': ", runs, name_of(kModes[i]), name);
        if (kModes[i] == Mode::kMachineCode) {
          const std::string gap =
              difference({{{name, actual[i].tensor(name)}}}, {{{name, actual[i - 1].tensor(name)}}});
          if (!gap.empty()) throw Error(place + gap);
        }
        const auto same = is_close(in_units_of(size, actual[i].tensor(name)), in_units_of(size, wanted), 1e-4);
        if (same) continue;
        // Rounding is to blame only if it also moves the interpreter, which rounds far less often than a fast kernel.
        const Tensor exact = in_float64(net, inputs, runs, name).cast(wanted.dtype());
        if (!is_close(in_units_of(size, wanted), in_units_of(size, exact), 1e-5)) throw Unsuitable();
        throw Error(place + same.message());
      }
    }
  }
}

// A step of a few units in the last place shows a weight that is rounded more than once.
void compare_movements(const Net& training, const std::vector<Gradient>& gradients, TensorMap inputs) {
  constexpr double kRate = 0x1p-22;
  const Names state = state_blobs(training);
  Workspace exact;
  exact.set(inputs);
  run_reference(training, exact);
  Workspace stepped;
  stepped.set(inputs);
  compile(Sgd{.rate = kRate}.apply(training, gradients), {.threads = 1}).run(stepped);
  for (const auto& [blob, name] : gradients) {
    if (std::ranges::count(state, blob) > 0) continue;
    const std::vector<double> before = inputs[blob].to_vector<double>(), slope = exact.tensor(name).to_vector<double>();
    const std::vector<float> after = stepped.tensor(blob).to_vector<float>();
    const double error_of_slope = 2e-4 * (1 + largest(exact.tensor(name)));
    for (size_t i = 0; i < after.size(); ++i) {
      const double spacing = std::nextafter(std::abs(after[i]), INFINITY) - std::abs(after[i]);
      if (std::abs(after[i] - before[i] + kRate * slope[i]) <= spacing / 2 + kRate * error_of_slope) continue;
      throw Error(fmt::format("'{}' moved by {}, not {}", blob, after[i] - before[i], -kRate * slope[i]));
    }
  }
}

// Both nets are interpreted, so their blobs agree but for the order of sums.
void compare_blobs(const Net& net, const Names& names, const Net& other, const Names& other_names,
                   const TensorMap& inputs) {
  const TensorMap expected = interpreted(net, inputs, names), actual = interpreted(other, inputs, other_names);
  for (size_t i = 0; i < names.size(); ++i) {
    const double size = 1 + largest(expected.at(names[i]));
    const auto same = is_close(in_units_of(size, actual.at(other_names[i])), in_units_of(size, expected.at(names[i])));
    if (!same) throw Error("'" + names[i] + "': " + same.message());
  }
}

Net as_call(Net function, const Names& inputs, const Names& outputs) {
  function.inputs = inputs;
  function.outputs = outputs;
  Net net;
  net.add("Call", inputs, outputs, {{"net", std::move(function)}});
  return net;
}

bool may_spin(const Operator& op) {
  const auto is_plain = [](const Operator& inner) { return construct_of(inner) == Construct::kNone; };
  return op.type == "While" && std::ranges::none_of(op.subnet("loop_net")->operators, is_plain);
}

struct Verdict {
  bool is_suitable = true;
  std::string stage;  // empty if all is well
  std::string fault;
};

void hold_properties(const Net& net, const RandomProgram& program, unsigned seed, std::string& stage) {
  if (any_operator(net, may_spin)) throw Unsuitable();
  Workspace fed;
  fed.set(program.inputs);
  try {
    Workspace results(&fed);
    run_reference(net, results);
  } catch (const Error&) {
    throw Unsuitable();
  }
  Net flat = net;
  inline_do(flat);
  const Lifted lifted(flat, {}, {});
  GradientOptions options = program.options;
  std::erase_if(options.losses, [&](const Loss& loss) { return !lifted.mentions(loss.blob); });
  std::erase_if(options.wrt, [&](const std::string& name) { return !lifted.mentions(name); });
  if (options.losses.empty() || options.wrt.empty()) throw Unsuitable();

  Names blobs;
  TensorMap inputs;
  for (const auto& [name, tensor] : program.inputs) {
    if (lifted.mentions(name)) blobs.push_back(name);
    if (lifted.mentions(name) || name == "seed" || name == "rate") inputs[name] = tensor;
  }

  stage = "values";
  compare_runs(net, net, inputs, blobs);

  stage = "gradients, saved and reloaded";
  const auto [training, gradients] = differentiate(net, options);
  Names fetch;
  for (const Gradient& gradient : gradients) fetch.push_back(gradient.name);
  const Net reloaded = parse_net(to_text(training));
  compare_runs(training, reloaded, inputs, fetch);

  stage = "the training net, written from its graph";
  const Net written = to_net(Lifted(training, {}, fetch).graph);
  compare_blobs(training, fetch, written, written.outputs, inputs);

  stage = "gradients through a Call";
  const Differentiated called = differentiate(as_call(net, blobs, blobs), options);
  Names through_call;
  for (const Gradient& gradient : called.gradients) through_call.push_back(gradient.name);
  compare_blobs(training, fetch, called.net, through_call, inputs);
  compare_runs(called.net, called.net, inputs, through_call);

  stage = "the forward pass of the training net";
  compare_runs(net, training, inputs, blobs);

  stage = "a training step";
  Net step = training;
  std::vector<Gradient> trained = gradients;
  std::erase_if(trained, [](const Gradient& one) { return one.blob == "rows" || one.blob == "spread"; });
  for (const auto& [blob, name] : trained) step.add("SgdUpdate", {blob, name, "rate"}, {blob}).domain = "backflow";
  compare_runs(step, step, inputs, {});

  stage = "how far a small step moves the weights";
  compare_movements(training, trained, inputs);

  stage = "a step that skips the weights without a gradient";
  const Net coasting = Momentum{.rate = 0.01, .weight_decay = 1}.apply(training, trained);
  compare_runs(coasting, coasting, inputs, {});

  stage = "second-order gradients";
  Net penalized = reloaded;
  GradientOptions again{.wrt = options.wrt};
  for (const std::string& name : fetch) {
    penalized.add("SumSqrElements", {name}, {name + "_penalty"}).name = "penalty";
    again.losses.emplace_back(name + "_penalty");
  }
  const Differentiated second = differentiate(penalized, again);
  fetch.clear();
  for (const Gradient& gradient : second.gradients) fetch.push_back(gradient.name);
  compare_runs(second.net, second.net, inputs, fetch);

  stage = "finite differences";
  const auto check = [&](int order) {
    const GradientCheck result = check_gradients(net, fed, options, order);
    if (!result.holds()) throw Error(result.fault);
  };
  check(1);
  options.wrt = {options.wrt[seed % options.wrt.size()]};
  check(seed % 8 == 0 ? 3 : 2);
}

Verdict judge(const Net& net, const RandomProgram& program, unsigned seed) {
  std::string stage = "lifting";
  try {
    hold_properties(net, program, seed, stage);
  } catch (const Unsuitable&) {
    return {.is_suitable = false};
  } catch (const Error& error) {
    return {.stage = stage, .fault = error.what()};
  }
  return {};
}

unsigned setting(const char* name, unsigned otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoul(text);
}

TEST(RandomPrograms, AgreeWithTheInterpreterAndFiniteDifferences) {
  const unsigned first = setting("BACKFLOW_FIRST_SEED", 0);
  const unsigned count = setting("BACKFLOW_SEEDS", 40);
  unsigned suitable = 0;
  for (unsigned seed = first; seed < first + count; ++seed) {
    const RandomProgram program = random_program(seed);
    const Verdict verdict = judge(program.net, program, seed);
    suitable += verdict.is_suitable ? 1 : 0;
    if (verdict.stage.empty()) continue;
    const Net small =
        shrink(program.net, [&](const Net& net) { return judge(net, program, seed).stage == verdict.stage; });
    std::string task = "losses:";
    for (const Loss& loss : program.options.losses) task += " " + loss.blob;
    task += "; by:";
    for (const std::string& name : program.options.wrt) task += " " + name;
    ADD_FAILURE() << "seed " << seed << ", " << verdict.stage << ": " << judge(small, program, seed).fault << "\n"
                  << task << "\n"
                  << to_text(small);
  }
  RecordProperty("suitable", static_cast<int>(suitable));
  EXPECT_GE(suitable, count / 2) << "too few programs were put to the test";
}

TEST(RandomPrograms, ShrinkToWhatMatters) {
  const auto drops_in_a_loop = [](const Net& net) {
    return any_operator(net, [](const Operator& op) {
      return op.type == "While" &&
             any_operator(*op.subnet("loop_net"), [](const Operator& inner) { return inner.type == "Dropout"; });
    });
  };
  int shrunk = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    const Net net = random_program(seed).net;
    if (!drops_in_a_loop(net)) continue;
    const Net small = shrink(net, drops_in_a_loop);
    ASSERT_EQ(small.operators.size(), 1) << to_text(small);
    const Net* head = small.operators[0].subnet("cond_net");
    EXPECT_TRUE(head == nullptr || head->operators.empty());
    const auto& body = small.operators[0].subnet("loop_net")->operators;
    ASSERT_EQ(body.size(), 1);
    EXPECT_EQ(body[0].type, "Dropout");
    ++shrunk;
  }
  EXPECT_GT(shrunk, 2);
}

}  // namespace
}  // namespace backflow::test
