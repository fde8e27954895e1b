// The reference kernels of a recurrent layer: one sequence after another, one step at a time.
#include "ops/cell_variants.h"
#include "ops/recurrent.h"
#include "ops/reference.h"

namespace backflow::recurrent {
namespace {

using kernels::CellKind;
using kernels::kCandidate;
using kernels::kGates;
using Gate = kernels::Activated<double>;
using Reals = std::vector<double>;

// A layer, from the first `count` inputs of a node.
struct Layer {
  Layer(const Evaluation& node, size_t count)
      : form(Form::of(node.args)),
        cell(form.cell),
        variant(variant_of(cell)),
        hidden(node.input(kR).shape()[1]),
        width(node.input(kW).shape()[1]) {
    cell.hidden = hidden;
    for (size_t i = 0; i < form.lengths_input(); ++i) in.push_back(node.input(i).to_vector<double>());
    std::vector<int64_t> numbers;
    std::optional<std::span<const int64_t>> lengths;
    if (count > form.lengths_input()) lengths = numbers = node.input(count - 1).to_vector<int64_t>();
    plan(schedule, form, node.input(kX).shape(), node.input(kStates).shape()[0], lengths);
  }

  // Where b holds the peephole weight of a unit: 0 is the input gate's, 1 the output gate's and 2 the forget gate's.
  int64_t peephole(int which, int64_t unit) const { return 2 * cell.gates_size() + which * hidden + unit; }
  double peep(int which, int64_t unit, double c) const {
    return form.peepholes ? in[kB][peephole(which, unit)] * c : 0;
  }

  // Activates the sum of a gate, and notes in `entry` what a record holds of it.
  double open(kernels::CellPart part, double sum, double& entry) const {
    const double value = variant.activations[part](sum).value;
    entry = cell.variant ? sum : value;
    return value;
  }
  Gate recall(kernels::CellPart part, double entry) const {
    const kernels::CellActivation& activation = variant.activations[part];
    if (cell.variant) return activation(entry);
    if (activation.kind == kernels::CellActivation::kRelu) return {entry, entry > 0 ? 1.0 : 0.0};
    return {entry, activation.kind == kernels::CellActivation::kTanh ? 1 - entry * entry : entry * (1 - entry)};
  }

  Form form;
  kernels::Cell cell;
  kernels::CellVariant variant;
  int64_t hidden, width;
  std::vector<Reals> in;
  kernels::Schedule schedule;
};

double affine_row(double bias, const double* weights, const double* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) bias += weights[i] * x[i];
  return bias;
}

// Fills a record that holds the states before its step, and writes those after it.
void advance(const Layer& layer, const double* x, double* record, double* h, double* c) {
  const kernels::Cell& cell = layer.cell;
  const double* before = record + cell.state(0);
  const auto from_x = [&](int64_t row) {
    return affine_row(layer.in[kB][row], layer.in[kW].data() + row * layer.width, x, layer.width);
  };
  const auto from_state = [&](int64_t row, const double* state) {
    return affine_row(layer.in[kB][cell.gates_size() + row], &layer.in[kR][row * layer.hidden], state, layer.hidden);
  };
  const auto sum = [&](int64_t row) { return from_x(row) + from_state(row, before); };

  if (cell.is_gru()) {
    double* term = record + cell.reset_term();
    const bool resets_last = cell.kind == CellKind::kGru;
    Reals gates(2 * layer.hidden);
    for (int64_t row = 0; row < 2 * layer.hidden; ++row) gates[row] = layer.open(kGates, sum(row), record[row]);
    for (int64_t u = 0; u < layer.hidden; ++u) {
      term[u] = resets_last ? from_state(cell.gate(2) + u, before) : gates[cell.gate(0) + u] * before[u];
    }
    for (int64_t u = 0; u < layer.hidden; ++u) {
      const int64_t fresh = cell.gate(2) + u;
      const double reset = gates[cell.gate(0) + u], update = gates[cell.gate(1) + u];
      const double total = from_x(fresh) + (resets_last ? reset * term[u] : from_state(fresh, term));
      h[u] = update * before[u] + (1 - update) * layer.open(kCandidate, total, record[fresh]);
    }
    return;
  }
  for (int64_t u = 0; u < layer.hidden; ++u) {
    if (!cell.is_lstm()) {
      h[u] = layer.open(kGates, sum(u), record[u]);
      continue;
    }
    const int64_t in = cell.gate(0) + u, forget = cell.gate(1) + u, fresh = cell.gate(2) + u, out = cell.gate(3) + u;
    const double admitted = layer.open(kGates, sum(in) + layer.peep(0, u, c[u]), record[in]);
    const double kept = layer.open(kGates, sum(forget) + layer.peep(2, u, c[u]), record[forget]);
    c[u] = (layer.variant.input_forget ? 1 - admitted : kept) * c[u] +
           admitted * layer.open(kCandidate, sum(fresh), record[fresh]);
    h[u] = layer.open(kGates, sum(out) + layer.peep(1, u, c[u]), record[out]) *
           layer.variant.activations[kernels::kMemory](c[u]).value;
  }
}

// One step of the backward pass. It adds to `d`, which holds a gradient for each input, and carries those of the
// states.
class Retreat {
 public:
  Retreat(const Layer& layer, std::vector<Reals>& d, const double* record, int64_t place, int64_t sequence)
      : layer_(layer),
        cell_(layer.cell),
        d_(d),
        record_(record),
        place_(place),
        dh_(&d[kStates][sequence * layer.hidden]),
        dc_(&d.back()[sequence * layer.hidden]) {}

  void run(const double* dy) {
    Reals of_h(layer_.hidden);
    for (int64_t u = 0; u < layer_.hidden; ++u) of_h[u] = dy[u] + std::exchange(dh_[u], 0);
    if (cell_.is_gru()) return gru(of_h);
    for (int64_t u = 0; u < layer_.hidden; ++u) {
      if (cell_.is_lstm()) {
        lstm_unit(u, of_h[u]);
      } else {
        const double slope = gate(u).slope;
        to_sum(u, slope == 0 && cell_.kind == CellKind::kRelu ? 0 : of_h[u] * slope);
      }
    }
  }

 private:
  Gate gate(int64_t row, kernels::CellPart part = kGates) const { return layer_.recall(part, record_[row]); }

  void to_x(int64_t row, double gradient) {
    d_[kB][row] += gradient;
    for (int64_t i = 0; i < layer_.width; ++i) {
      d_[kW][row * layer_.width + i] += gradient * layer_.in[kX][place_ * layer_.width + i];
      d_[kX][place_ * layer_.width + i] += gradient * layer_.in[kW][row * layer_.width + i];
    }
  }

  void to_state(int64_t row, double gradient, const double* state, double* dstate) {
    d_[kB][cell_.gates_size() + row] += gradient;
    for (int64_t i = 0; i < layer_.hidden; ++i) {
      d_[kR][row * layer_.hidden + i] += gradient * state[i];
      dstate[i] += gradient * layer_.in[kR][row * layer_.hidden + i];
    }
  }

  void to_sum(int64_t row, double gradient) {
    to_x(row, gradient);
    to_state(row, gradient, record_ + cell_.state(0), dh_);
  }

  // For an LSTM's gate, which may peep at the memory `c`. Returns what that memory gets.
  double to_gate(int64_t row, double of_gate, int peephole, int64_t unit, double c) {
    const double gradient = of_gate * gate(row).slope;
    to_sum(row, gradient);
    if (layer_.form.peepholes) d_[kB][layer_.peephole(peephole, unit)] += gradient * c;
    return layer_.peep(peephole, unit, gradient);
  }

  void lstm_unit(int64_t u, double of_h) {
    const int64_t in = cell_.gate(0) + u, forget = cell_.gate(1) + u;
    const int64_t fresh = cell_.gate(2) + u, out = cell_.gate(3) + u;
    const double before = record_[cell_.state(1) + u];
    const bool is_coupled = layer_.variant.input_forget;
    const Gate candidate = gate(fresh, kCandidate);
    const double admitted = gate(in).value, kept = is_coupled ? 1 - admitted : gate(forget).value;
    const double after = kept * before + admitted * candidate.value;
    const Gate shown = layer_.variant.activations[kernels::kMemory](after);
    const double of_c = dc_[u] + of_h * gate(out).value * shown.slope + to_gate(out, of_h * shown.value, 1, u, after);
    to_sum(fresh, of_c * admitted * candidate.slope);
    dc_[u] = of_c * kept + to_gate(in, of_c * (candidate.value - (is_coupled ? before : 0)), 0, u, before);
    if (!is_coupled) dc_[u] += to_gate(forget, of_c * before, 2, u, before);
  }

  void gru(const Reals& of_h) {
    const double *before = record_ + cell_.state(0), *term = record_ + cell_.reset_term();
    const bool resets_last = cell_.kind == CellKind::kGru;
    Reals of_scaled(layer_.hidden);  // the gradient of the product with the reset gate
    for (int64_t u = 0; u < layer_.hidden; ++u) {
      const Gate update = gate(cell_.gate(1) + u), fresh = gate(cell_.gate(2) + u, kCandidate);
      const double of_fresh = of_h[u] * (1 - update.value) * fresh.slope;
      dh_[u] += of_h[u] * update.value;
      to_sum(cell_.gate(1) + u, of_h[u] * (before[u] - fresh.value) * update.slope);
      to_x(cell_.gate(2) + u, of_fresh);
      if (resets_last) {
        of_scaled[u] = of_fresh;
      } else {
        to_state(cell_.gate(2) + u, of_fresh, term, of_scaled.data());
      }
    }
    for (int64_t u = 0; u < layer_.hidden; ++u) {
      const Gate reset = gate(cell_.gate(0) + u);
      to_sum(cell_.gate(0) + u, of_scaled[u] * (resets_last ? term[u] : before[u]) * reset.slope);
      if (resets_last) {
        to_state(cell_.gate(2) + u, of_scaled[u] * reset.value, before, dh_);
      } else {
        dh_[u] += of_scaled[u] * reset.value;
      }
    }
  }

  const Layer& layer_;
  const kernels::Cell& cell_;
  std::vector<Reals>& d_;
  const double* record_;
  int64_t place_;
  double *dh_, *dc_;
};

void set(Evaluation& node, const Reals& values, size_t output) {
  node.set(Tensor::from(node.shape(output), values), output);
}

}  // namespace

void reference(Evaluation& node) {
  const Layer layer(node, node.input_count());
  const kernels::Schedule& schedule = layer.schedule;
  const size_t last = node.output_count() - 1;
  Result<double> y(node.shape());
  Result<double> records(node.shape(last));
  std::vector<Reals> states(layer.in.begin() + kStates, layer.in.end());
  for (int64_t rank = 0; rank < schedule.batch(); ++rank) {
    const int64_t own = schedule.sequence(rank) * layer.hidden;
    for (int64_t step = 0; step < schedule.length(rank); ++step) {
      const int64_t row = schedule.row(step, rank), place = schedule.place(row);
      double* record = &records[row * layer.cell.record_size()];
      for (int i = 0; i < std::ssize(states); ++i)
        std::copy_n(&states[i][own], layer.hidden, record + layer.cell.state(i));
      advance(layer, layer.in[kX].data() + place * layer.width, record, &states[0][own], &states.back()[own]);
      std::copy_n(&states[0][own], layer.hidden, &y[place * layer.hidden]);
    }
  }
  node.set(y);
  for (size_t i = 0; i < states.size(); ++i) set(node, states[i], 1 + i);
  node.set(records, last);
}

void reference_gradient(Evaluation& node) {
  const size_t count = node.input_count() - Form::of(node.args).gradient_extras();
  const Layer layer(node, count);
  const kernels::Schedule& schedule = layer.schedule;
  const Reals records = node.input(count).to_vector<double>(), dy = node.input(count + 1).to_vector<double>();
  std::vector<Reals> d(layer.in.size());
  for (size_t i = 0; i < d.size(); ++i) {
    d[i] = i < kStates ? Reals(layer.in[i].size()) : node.input(count + 2 + i - kStates).to_vector<double>();
  }
  for (int64_t rank = 0; rank < schedule.batch(); ++rank) {
    for (int64_t step = schedule.length(rank); step-- > 0;) {
      const int64_t row = schedule.row(step, rank), place = schedule.place(row);
      Retreat(layer, d, &records[row * layer.cell.record_size()], place, schedule.sequence(rank))
          .run(&dy[place * layer.hidden]);
    }
  }
  const std::span<const int64_t> wanted = node.args.integers("wanted");
  for (size_t i = 0; i < wanted.size(); ++i) set(node, d[wanted[i]], i);
}

}  // namespace backflow::recurrent
