// ONNX's Fourier transforms, and the windows and filters that go with them.
#include <numbers>

#include "ops/onnx/shorthand.h"
#include "ops/onnx/tables.h"
#include "ops/transforms.h"

namespace backflow::onnx {
namespace {

Value real_number(Value x) { return cast(as_scalar(x), DType::kFloat64); }

Value positive_count(Value x, const char* message) {
  const Value count = as_count(x);
  return require(count, less(number(x.graph(), 0), count), message);
}

Value in_output_type(const Lowering& op, Value x) {
  return cast(x, element_type(op.args, "output_datatype").value_or(DType::kFloat32));
}

// level - first * cos(angle) + second * cos(2 * angle), as the angle goes once around.
void cosine_window(Lowering& op, double level, double first, double second) {
  const Value size = real_number(positive_count(op.input(0), "the size must be positive"));
  const Value period = op.args.flag("periodic", true) ? size : size + -1.0;
  const Value angles = count_to(size) * (2 * std::numbers::pi) / period;
  const Value y = affine(emit(kCos, {angles}), -first, level);
  op.set(in_output_type(op, second == 0 ? y : y + emit(kCos, {angles * 2}) * second));
}

// Triangles between corners that are evenly spaced in mels, and rounded down to bins.
void mel_weights(Lowering& op) {
  const auto log_scale = [&](size_t input) { return emit(kLog, {affine(real_number(op.input(input)), 1.0 / 700, 1)}); };
  const Value count = real_number(op.input(0)) + 2.0;
  const Value length = real_number(op.input(1));
  const Value lowest = log_scale(3);
  const Value step = (log_scale(4) - lowest) / count;
  const Value hertz = affine(emit(kExp, {count_to(count) * step + lowest}), 700, -700);
  const Value corners = emit(kFloor, {hertz * (length + 1.0) / real_number(op.input(2))});
  const auto corner = [&](int64_t start, int64_t end) {
    return emit(kSlice, {corners, integers(op.graph, {start}), integers(op.graph, {end})});
  };
  const Value left = corner(0, -2);
  const Value peak = corner(1, -1);
  const Value right = corner(2, kToEnd);
  const Value bins = unsqueeze(count_to(emit(kFloor, {length * 0.5}) + 1.0), 1);
  const Value one = scalar_like(bins, 1);
  const Value rising = (bins - left) / emit(kMax, {peak - left, one});
  const Value falling = (right - bins) / emit(kMax, {right - peak, one});
  const Value slopes = emit(kRelu, {select(less(bins, peak), rising, falling)});
  op.set(in_output_type(op, select(equal(bins, peak), one, slopes)));
}

// Cuts the axis to `length`, or fills it with zeros, and gives real numbers an imaginary part.
Value as_complex(Value x, Value is_axis, Value length) {
  Graph& graph = x.graph();
  const Value parts = extent(x, -1);
  const Value is_number = equal(parts, clamp(parts, number(graph, 1), number(graph, 2)));
  const Value pairs = join({dimensions(x, 0, -1), integers(graph, {2})});
  const Value shape = require(select(is_axis, length, pairs), is_number, "the last axis must have 1 or 2 elements");
  const Value growth = shape - shape_of(x);
  return pad(x, join({times(growth, 0), growth}), scalar_like(x, 0));
}

// How often each bin of a one-sided spectrum stands in the whole one: twice, or once at either end, or not at all.
Value multiplicities(Value length) {
  const Value bins = count_to(length);
  return emit(kMin, {plus(emit(kSign, {length - times(bins, 2)}), 1), plus(bins, 1)});
}

Value transform(Value x, Value axis, Value length, bool inverse, bool one_sided) {
  Graph& graph = x.graph();
  const Value axes = count_to(rank_of(x));
  const Value is_axis = equal(axes, emit(kGather, {axes, axis}, {{"wrap", 1}}));
  if (one_sided && !inverse) {
    length = require(length, equal(extent(x, -1), number(graph, 1)), "a one-sided transform needs a real signal");
  }
  Value y = as_complex(x, is_axis, length);
  if (one_sided && inverse) {
    y = y * cast_like(reshape(multiplicities(length), select(is_axis, length, number(graph, 1))), x);
  }
  y = emit(kFourier, {y, axis}, {{"inverse", inverse}});
  if (inverse) y = y / cast_like(length, x);
  if (!one_sided) return y;
  const Value start = integers(graph, {0});
  if (inverse) return emit(kSlice, {y, start, integers(graph, {1}), integers(graph, {-1})});
  return emit(kSlice, {y, start, plus(length / number(graph, 2), 1), axis});
}

void dft(Lowering& op) {
  const Value x = op.input(0);
  const bool inverse = op.args.flag("inverse");
  const bool one_sided = op.args.flag("onesided");
  const Value axis = is_input(op, 2, "axis", 20)
                         ? as_count(op.input(2))
                         : integers(op.graph, {op.args.integer("axis", opset(op) < 20 ? 1 : -2)});
  const Value given = emit(kGather, {shape_of(x), axis}, {{"wrap", 1}});
  const Value length = op.has_input(1) ? op.input(1) : inverse && one_sided ? times(plus(given, -1), 2) : given;
  op.set(transform(x, axis, positive_count(length, "the length must be positive"), inverse, one_sided));
}

// Exporters also write a real signal without the last axis.
void stft(Lowering& op) {
  const Value given = op.input(0);
  const Value x = reshape(given, join({extent(given, 0), extent(given, 1), product_of(dimensions(given, 2))}));
  const Value step = positive_count(op.input(1), "the step must be positive");
  const Value asked = op.has_input(3) ? op.input(3) : op.has_input(2) ? extent(op.input(2), 0) : extent(x, 1);
  const Value length = positive_count(asked, "the length of a frame must be positive");
  const Value end =
      require(plus(extent(x, 1) - length, 1), less_equal(length, extent(x, 1)), "the signal is shorter than a frame");
  const Value starts = emit(kRange, {number(op.graph, 0), end, step});
  Value frames = gather(x, unsqueeze(starts, 1) + count_to(length), 1);
  if (op.has_input(2)) frames = frames * unsqueeze(expect_shape(op.input(2), length, "the window"), 1);
  op.set(transform(frames, integers(op.graph, {2}), length, false, op.args.flag("onesided", true)));
}

constexpr OperatorType window(std::string_view name, std::string_view doc, void (*lower)(Lowering&)) {
  return {.name = name, .doc = doc, .arguments = "output_datatype periodic", .lower = lower};
}

}  // namespace

OperatorTable signal_operators() {
  static constexpr OperatorType kTable[]{
      window("HannWindow", "Hann's window of the given size.", [](Lowering& op) { cosine_window(op, 0.5, 0.5, 0); }),
      window("HammingWindow", "Hamming's window of the given size.",
             [](Lowering& op) { cosine_window(op, 25.0 / 46, 21.0 / 46, 0); }),
      window("BlackmanWindow", "Blackman's window of the given size.",
             [](Lowering& op) { cosine_window(op, 0.42, 0.5, 0.08); }),
      {.name = "MelWeightMatrix",
       .doc = "(bands, length, sample rate, lowest, highest): the matrix that takes a spectrum to bands of mels.",
       .inputs = 5,
       .arguments = "output_datatype",
       .lower = mel_weights},
      {.name = "DFT",
       .doc = "(x, [length, [axis]]): the discrete Fourier transform. The last axis holds the parts of each number.",
       .inputs = {1, 3},
       .arguments = "axis inverse onesided",
       .lower = dft},
      {.name = "STFT",
       .doc = "(signal, step, [window, [length]]): the Fourier transform of each frame of the signal.",
       .inputs = {2, 4},
       .arguments = "onesided",
       .lower = stft},
  };
  return kTable;
}

}  // namespace backflow::onnx
