#include "ops/cell_variants.h"

#include <algorithm>
#include <cctype>

#include "ops/onnx/shorthand.h"

namespace backflow::recurrent {
namespace {

using kernels::CellActivation;
using kernels::CellKind;

struct ActivationType {
  std::string_view name;
  int settings = 0;  // 1 for an alpha, and 2 for a beta as well
  float alpha = 0;
  float beta = 0;
};

// In the order of CellActivation::Kind.
constexpr std::array<ActivationType, 11> kActivationTypes{{{"Sigmoid"},
                                                           {"Tanh"},
                                                           {"Relu"},
                                                           {"Affine", 2, 1, 0},
                                                           {"LeakyRelu", 1, 0.01F},
                                                           {"ThresholdedRelu", 1, 1},
                                                           {"ScaledTanh", 2, 1, 1},
                                                           {"HardSigmoid", 2, 0.2F, 0.5F},
                                                           {"Elu", 1, 1},
                                                           {"Softsign"},
                                                           {"Softplus"}}};

CellActivation::Kind activation_named(std::string_view name) {
  const auto lower_case = [](unsigned char letter) { return std::tolower(letter); };
  std::string known;
  for (size_t i = 0; i < kActivationTypes.size(); ++i) {
    if (std::ranges::equal(name, kActivationTypes[i].name, {}, lower_case, lower_case)) {
      return static_cast<CellActivation::Kind>(i);
    }
    known += fmt::format("{}{}", i == 0 ? "" : ", ", kActivationTypes[i].name);
  }
  fail("the activation {} is none of {}", quote(name), known);
}

// Each activation that takes an alpha takes the next in the list, and so with betas. But an Elman layer that lists one
// for every activation means them by place, as ONNX Runtime reads them.
std::vector<CellActivation> listed_activations(Args args, bool is_elman) {
  const std::span<const std::string> names = args.texts("activations");
  std::vector<CellActivation> activations;
  for (const std::string& name : names) {
    const CellActivation::Kind kind = activation_named(name);
    activations.push_back({kind, kActivationTypes[kind].alpha, kActivationTypes[kind].beta});
  }
  const auto hand_out = [&](std::span<const float> values, int setting, float CellActivation::* field) {
    size_t next = 0;
    for (CellActivation& activation : activations) {
      const bool takes_one = kActivationTypes[activation.kind].settings > setting;
      if (takes_one && next < values.size()) activation.*field = values[next];
      if (takes_one || (is_elman && values.size() == names.size())) ++next;
    }
  };
  hand_out(args.reals("activation_alpha"), 0, &CellActivation::alpha);
  hand_out(args.reals("activation_beta"), 1, &CellActivation::beta);
  return activations;
}

}  // namespace

kernels::CellVariant variant_of(const kernels::Cell& cell) {
  kernels::CellVariant usual;
  if (cell.kind != CellKind::kTanh) {
    usual.activations[kernels::kGates].kind =
        cell.kind == CellKind::kRelu ? CellActivation::kRelu : CellActivation::kSigmoid;
  }
  return cell.variant.value_or(usual);
}

void read_variant(kernels::Cell& cell, Args args, size_t side, size_t directions) {
  const size_t each = cell.activation_count();
  cell.variant.reset();
  kernels::CellVariant variant = variant_of(cell);
  if (const std::vector<CellActivation> listed = listed_activations(args, each == 1); !listed.empty()) {
    // An RNN's default names two, whatever its direction.
    if (listed.size() != each * directions && (each != 1 || listed.size() != 2)) {
      fail("it needs {} activations, but has {}", each * directions, listed.size());
    }
    std::copy_n(&listed[side * each], each, variant.activations.begin());
  }
  if (args.has("clip")) {
    const auto clip = static_cast<float>(args.real("clip"));
    if (!(clip > 0)) fail("clip must be positive, not {}", clip);
    // As in ONNX Runtime, an LSTM's memory is not clipped.
    for (size_t i = 0; i < std::min<size_t>(each, kernels::kMemory); ++i) variant.activations[i].clip = clip;
  }
  variant.input_forget = args.flag("input_forget");
  if (variant.input_forget && !cell.is_lstm()) fail("only an LSTM has input_forget");
  if (each == 1) cell.kind = variant.activations[0].kind == CellActivation::kRelu ? CellKind::kRelu : CellKind::kTanh;
  if (variant != variant_of(cell)) cell.variant = variant;
}

void write_variant(const kernels::Cell& cell, Arguments& arguments) {
  if (!cell.variant) return;
  std::vector<std::string> names;
  std::vector<float> alphas, betas;
  for (const CellActivation& activation : std::span(cell.variant->activations).first(cell.activation_count())) {
    const ActivationType& type = kActivationTypes[activation.kind];
    names.emplace_back(type.name);
    if (type.settings > 0) alphas.push_back(activation.alpha);
    if (type.settings > 1) betas.push_back(activation.beta);
  }
  arguments.emplace_back("activations", std::move(names));
  if (!alphas.empty()) arguments.emplace_back("activation_alpha", std::move(alphas));
  if (!betas.empty()) arguments.emplace_back("activation_beta", std::move(betas));
  if (const float clip = cell.variant->activations[0].clip; std::isfinite(clip)) arguments.emplace_back("clip", clip);
  if (cell.variant->input_forget) arguments.emplace_back("input_forget", 1);
}

Value activate(const CellActivation& activation, Value x) {
  if (std::isfinite(activation.clip)) {
    const Value low = scalar_like(x, -activation.clip);
    x = onnx::lowered("Clip", {x, low, -low});
  }
  if (activation.kind == CellActivation::kAffine) return affine(x, activation.alpha, activation.beta);
  if (activation.kind == CellActivation::kScaledTanh) return emit(kTanh, {x * activation.beta}) * activation.alpha;
  const ActivationType& type = kActivationTypes[activation.kind];
  Arguments arguments{{"alpha", activation.alpha}, {"beta", activation.beta}};
  arguments.resize(type.settings);
  return onnx::lowered(type.name, {x}, std::move(arguments));
}

}  // namespace backflow::recurrent
