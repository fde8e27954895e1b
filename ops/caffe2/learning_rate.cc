// Caffe2's learning rate schedules, worked out in float64 from the step count.
#include <cmath>
#include <numbers>

#include "ops/caffe2/shorthand.h"
#include "ops/caffe2/tables.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

// The step count `t`, and shorthand that lets the policies read as formulas.
class Schedule {
 public:
  Schedule(Args settings, Value steps) : args(settings), t(steps) {}

  Value of(double number) const { return scalar_like(t, number); }
  Value power(Value base, Value exponent) const { return emit(kPow, {base, exponent}); }
  Value periods(double length) const { return emit(kFloor, {t / of(length)}); }
  Value until(double end, Value before, Value after) const { return select(less(t, of(end)), before, after); }
  Value at_least(double floor, Value x) const { return emit(kMax, {x, of(floor)}); }
  Schedule from(double start) const { return {args, t + -start}; }

  double positive(std::string_view name, std::optional<double> fallback = {}) const {
    const double value = args.real(name, fallback);
    if (!(value > 0)) fail("the argument {} must be positive, not {}", quote(name), value);
    return value;
  }

  Value warmup(double start, double length) const {
    return until(length, affine(t, (1 - start) / length, start), of(1));
  }
  Value inverse() const { return power(affine(t, args.real("gamma"), 1), of(-args.real("power"))); }

  const Args args;
  const Value t;
};

Value alternate(const Schedule& s) {
  const bool active_first = s.args.flag("active_first", true);
  const double active = s.args.real("active_period");
  const double inactive = s.args.real("inactive_period");
  if (!(active >= 0 && inactive >= 0 && active + inactive > 0)) fail("the periods must add up to a positive length");
  const Schedule phase(s.args, emit(kMod, {s.t, s.of(active + inactive)}));
  return active_first ? phase.until(active, s.of(1), s.of(0)) : phase.until(inactive, s.of(0), s.of(1));
}

Value hill(const Schedule& s) {
  const double top = s.args.real("num_iter", 0);
  const Value falling = s.at_least(s.args.real("end_multiplier", 0), s.from(top).inverse());
  return s.until(top, s.warmup(s.args.real("start_multiplier", 0), top), falling);
}

Value slope(const Schedule& s) {
  const double start = s.args.real("num_iter_1", 0);
  const double first = s.args.real("multiplier_1", 0);
  const double last = s.args.real("multiplier_2", 0);
  const Value line = affine(s.from(start).t, (last - first) / (s.args.real("num_iter_2", 0) - start), first);
  return s.until(start, s.of(first), s.at_least(last, line));
}

Value pieces(const Schedule& s) {
  const Value later = s.until(s.args.real("n2", 0), s.of(s.args.real("m2", 0.5)), s.of(s.args.real("m3", 0.5)));
  return s.until(s.args.real("n1", 0), s.of(s.args.real("m1", 0.5)), later);
}

Value constant_then_linear(const Schedule& s) {
  const double start = s.args.real("start_warmup_multiplier", 0.1F);
  const double wait = s.args.real("constant_warmup_num_iter", 1e7);
  return s.until(wait, s.of(start), s.from(wait).warmup(start, s.args.real("linear_warmup_num_iter", 1e7)));
}

Value cyclical(const Schedule& s) {
  const double half = s.positive("stepsize");
  const Value cycles = s.periods(2 * half);
  const Value from_peak = emit(kAbs, {s.t * (1 / half) - affine(cycles, 2, 1)});
  const Value height = s.at_least(0, affine(from_peak, -1, 1)) * s.power(s.of(s.args.real("decay", 1)), cycles);
  return affine(height, std::abs(s.args.real("max_lr", 0.005F) / s.args.real("base_lr")) - 1, 1);
}

Value cosine(const Schedule& s) {
  const double period = s.positive("period", 50);
  const double growth = s.positive("t_mult", 1);
  Value restarts = s.periods(period);
  Value phase = s.t / s.of(period) - restarts;
  if (growth != 1) {
    const Value grown = affine(s.t / s.of(period), growth - 1, 1);
    restarts = emit(kFloor, {emit(kLog, {grown}) / s.of(std::log(growth))});
    phase = affine(grown / s.power(s.of(growth), restarts), 1 / (growth - 1), -1 / (growth - 1));
  }
  const double low = s.args.real("min_lr", 0.1F);
  const double high = s.args.real("max_lr", 0.5);
  const Value wave = affine(emit(kCos, {phase * std::numbers::pi}), (high - low) / 2, (high + low) / 2);
  return wave * s.power(s.of(s.args.real("lr_shrink", 0.99F)), restarts);
}

struct Policy {
  std::string_view name;
  Value (*factor)(const Schedule&);
};

constexpr Policy kPolicies[]{
    {"fixed", [](const Schedule& s) { return s.of(1); }},
    {"step", [](const Schedule& s) { return s.power(s.of(s.args.real("gamma")), s.periods(s.positive("stepsize"))); }},
    {"exp", [](const Schedule& s) { return s.power(s.of(s.args.real("gamma")), s.t); }},
    {"inv", [](const Schedule& s) { return s.inverse(); }},
    {"poly",
     [](const Schedule& s) {
       return s.power(affine(s.t / s.of(s.positive("max_iter")), -1, 1), s.of(s.args.real("power")));
     }},
    {"linearWarmup",
     [](const Schedule& s) { return s.warmup(s.args.real("start_multiplier", 0), s.args.real("num_iter", 0)); }},
    {"constantWarmup",
     [](const Schedule& s) {
       return s.until(s.args.real("num_iter", 0), s.of(s.args.real("multiplier", 0.5)), s.of(1));
     }},
    {"gate",
     [](const Schedule& s) {
       return s.until(s.args.real("num_iter", 0), s.of(s.args.real("multiplier_1", 1)),
                      s.of(s.args.real("multiplier_2", 1)));
     }},
    {"alter", alternate},
    {"hill", hill},
    {"slope", slope},
    {"pieceWarmup", pieces},
    {"constantThenLinearWarmup", constant_then_linear},
    {"cyclical", cyclical},
    {"cosine", cosine},
};

void learning_rate(Lowering& op) {
  const std::string_view name = op.args.text("policy");
  const Schedule schedule(op.args, cast(as_scalar(op.input(0)), DType::kFloat64));
  std::string known;
  for (const Policy& policy : kPolicies) {
    if (policy.name == name) return op.set(cast(policy.factor(schedule) * op.args.real("base_lr"), DType::kFloat32));
    known += fmt::format(" {}", policy.name);
  }
  fail("the policy {} is not supported. These are:{}", quote(name), known);
}

}  // namespace

OperatorTable learning_rate_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "LearningRate",
       .doc = "A float32 scalar: `base_lr` times the factor that `policy` gives for this step count.",
       .arguments =
           "base_lr policy gamma power stepsize max_iter num_iter start_multiplier end_multiplier multiplier "
           "multiplier_1 multiplier_2 num_iter_1 num_iter_2 active_first active_period inactive_period m1 m2 m3 "
           "n1 n2 start_warmup_multiplier constant_warmup_num_iter linear_warmup_num_iter max_lr min_lr decay "
           "period t_mult lr_shrink",
       .lower = learning_rate},
  };
  return kTable;
}

}  // namespace backflow::caffe2
