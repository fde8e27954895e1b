// Rules for random draws and the steps of optimisers.
#include <cmath>
#include <numbers>

#include "onnx/export/rules.h"
#include "ops/updates.h"

namespace backflow::onnx_export {
namespace {

// The stream of ops/primitives/random.cc, bit for bit. ONNX's own random operators are no function of a key, so a
// backward pass could not count on drawing the same numbers.
class Stream {
 public:
  explicit Stream(const Translation& node) : build_(node.build), shape_(node.list(1)) {
    const Wire key = cast(node.input(0), DType::kUint64);
    start_ = mix(mix(entry(key, 0) + word(kStep)) + entry(key, 1) * word(kStep));
  }

  // The offset of each element of the result.
  Wire places() const { return cast(reshape(count_to(reduce("ReduceProd", shape_, {0})), shape_), DType::kUint64); }
  Wire bits(Wire places) const { return mix(start_ + places * word(kStep)); }
  Wire uniform(Wire places, DType dtype) const {
    const int digits = dtype == DType::kFloat32 ? 24 : 53;
    return cast(shifted(bits(places), word(64 - digits)), dtype) * std::ldexp(1.0, -digits);
  }

  Wire word(uint64_t value) const { return build_.constant(Tensor::scalar(value)); }
  static Wire shifted(Wire x, Wire by) { return op("BitShift", {x, by}, {{"direction", "RIGHT"}}); }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  Wire mix(Wire z) const {
    const auto fold = [&](Wire x, uint64_t by) { return op("BitwiseXor", {x, shifted(x, word(by))}); };
    z = fold(z, 30) * word(0xbf58476d1ce4e5b9);
    z = fold(z, 27) * word(0x94d049bb133111eb);
    return fold(z, 31);
  }

  Builder& build_;
  Wire shape_;
  Wire start_;
};

void draw_uniform(Translation& node) {
  const Stream stream(node);
  node.set(stream.uniform(stream.places(), node.dtype(2)));
}

void draw_normal(Translation& node) {
  const Stream stream(node);
  const Wire even = stream.places() * 2;
  const Wire radius = op("Sqrt", {op("Log", {1 - stream.uniform(even, DType::kFloat64)}) * -2});
  const Wire angle = stream.uniform(even + 1, DType::kFloat64) * (2 * std::numbers::pi);
  node.set(cast(radius * op("Sin", {angle + std::numbers::pi / 2}), node.dtype(2)));
}

void draw_mask(Translation& node) {
  const Stream stream(node);
  const Wire ratio = cast(node.single(2), DType::kFloat64);
  const Wire places = stream.places();
  const Wire one = stream.word(1);
  const Wire half = Stream::shifted(stream.bits(Stream::shifted(places, one)), op("BitwiseAnd", {places, one}) * 32);
  const Wire draw = op("BitwiseAnd", {half, stream.word(0xffffffff)});
  const Wire kept = op("LessOrEqual", {as_int64(ratio * 0x1p32), as_int64(draw)});
  node.set(where(kept, cast(number(ratio, 1) / (1 - ratio), node.dtype(2)), 0));
}

Wire setting(const Translation& node, size_t input) { return cast(node.single(input), node.dtype(0)); }

void sgd_step(Translation& node, const UpdateSettings& /*settings*/, Wire g) {
  node.set(node.input(0) - setting(node, 2) * g);
}

void momentum_step(Translation& node, const UpdateSettings& settings, Wire g) {
  const Wire velocity = node.input(1) * settings.beta1 + g;
  node.outputs = {node.input(0) - setting(node, 3) * velocity, velocity};
}

void adagrad_step(Translation& node, const UpdateSettings& settings, Wire g) {
  const Wire squares = node.input(1) + g * g;
  const Wire direction = g / (op("Sqrt", {squares}) + settings.epsilon);
  node.outputs = {node.input(0) - setting(node, 3) * direction, squares};
}

void adam_step(Translation& node, const UpdateSettings& settings, Wire g) {
  const Wire w = node.input(0);
  const Wire step = cast(node.single(5), DType::kFloat64);
  const auto follow = [](Wire average, double beta, Wire latest) {
    const Wire kept = average * beta;
    return kept + latest * (1 - beta);
  };
  const auto unbiased = [&](Wire average, double beta) {
    return average / cast(1 - op("Pow", {number(step, beta), step}), w->dtype);
  };
  const Wire mean = follow(node.input(1), settings.beta1, g);
  const Wire squares = follow(node.input(2), settings.beta2, g * g);
  const Wire spread = op("Sqrt", {unbiased(squares, settings.beta2)}) + settings.epsilon;
  const Wire direction = unbiased(mean, settings.beta1) / spread + w * settings.weight_decay;
  node.outputs = {w - setting(node, 4) * direction, mean, squares};
}

// What all updates do around their step.
template <void (*Step)(Translation&, const UpdateSettings&, Wire)>
void update(Translation& node) {
  const Wire g = node.input(node.output_count());
  const auto settings = UpdateSettings::of(*update_rule(*node.node.primitive), node.args);
  Step(node, settings, settings.l2 == 0 ? g : g + node.input(0) * settings.l2);
  const auto keep_where = [&](Wire rests) {
    for (size_t i = 0; i < node.output_count(); ++i) node.set(where(rests, node.input(i), node.outputs[i]), i);
  };
  if (settings.lazy) {
    keep_where(equal(reduce("ReduceSum", op("Abs", {g}), axes_between(1, node.rank(0)), true), 0));
  }
  if (const size_t last = update_switch(node.output_count()); last < node.input_count()) {
    keep_where(op("Not", {node.single(last)}));
  }
}

Wire total(Wire x) { return reduce("ReduceSum", as_vector(x), {0}); }

void clip_gradients(Translation& node) {
  const auto [value, norm] = ClipSettings::of(node.args);
  Wire squares = node.build.scalar(DType::kFloat64, 0);
  for (size_t i = 0; i < node.input_count(); ++i) {
    const Wire g = node.input(i);
    node.set(std::isfinite(value) ? op("Min", {at_least(g, -value), number(g, value)}) : g, i);
    const Wire wide = cast(node.outputs[i], DType::kFloat64);
    squares = squares + total(wide * wide);
  }
  if (std::isinf(norm)) return;
  const Wire factor = number(squares, norm) / at_least(op("Sqrt", {squares}), norm);
  for (Wire& g : node.outputs) g = g * cast(factor, g->dtype);
}

// ONNX has no way to refuse a value.
void checked_loss(Translation& node) {
  const Wire loss = cast(node.input(0), DType::kFloat64);
  node.set(total(node.input_count() == 1 ? loss : loss * cast(node.input(1), DType::kFloat64)));
}

constexpr RuleRow kStateRules[]{
    {kNextRandom, [](Translation& node) { node.set(node.input(0) + node.build.integers({0, 1})); }},
    {kRandomUniform, draw_uniform},
    {kRandomNormal, draw_normal},
    {kDropoutMask, draw_mask},
    {kSgdUpdate, update<sgd_step>},
    {kMomentumUpdate, update<momentum_step>},
    {kAdagradUpdate, update<adagrad_step>},
    {kAdamUpdate, update<adam_step>},
    {kClipGradients, clip_gradients},
    {kCheckedLoss, checked_loss},
};

}  // namespace

RuleTable state_rules() { return kStateRules; }

Wire fresh_random_key(Builder& build) {
  const Arguments attributes{{"dtype", type_code(DType::kFloat64)}, {"high", 0x1p52}, {"shape", List{2}}};
  return as_int64(build.add("RandomUniform", {}, attributes, {DType::kFloat64})[0]);
}

}  // namespace backflow::onnx_export
