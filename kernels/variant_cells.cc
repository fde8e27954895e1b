#include "kernels/variant_cells.h"

namespace backflow::kernels::variant {
namespace {

using Gate = Activated<float>;

Gate activate(const Cell& cell, CellPart part, float sum) { return cell.variant->activations[part](sum); }

/// One unit of an LSTM, from the sums in a record.
struct LstmUnit {
  LstmUnit(const Cell& cell, const float* record)
      : in(activate(cell, kGates, record[cell.gate(0)])),
        forget(cell.variant->input_forget ? Gate{1 - in.value, 0} : activate(cell, kGates, record[cell.gate(1)])),
        fresh(activate(cell, kCandidate, record[cell.gate(2)])),
        out(activate(cell, kGates, record[cell.gate(3)])),
        before(record[cell.state(1)]),
        after(forget.value * before + in.value * fresh.value),
        shown(activate(cell, kMemory, after)) {}

  Gate in, forget, fresh, out;
  float before, after;
  Gate shown;
};

Gate reset_gate(const Cell& cell, const float* record) { return activate(cell, kGates, record[cell.gate(0)]); }

float advance_gru_unit(const Cell& cell, float* record) {
  float& sum = record[cell.gate(2)];
  if (cell.kind == CellKind::kGru) sum += reset_gate(cell, record).value * record[cell.reset_term()];
  const float update = activate(cell, kGates, record[cell.gate(1)]).value;
  return update * record[cell.state(0)] + (1 - update) * activate(cell, kCandidate, sum).value;
}

void retreat_lstm_unit(const Cell& cell, const float* record, float of_h, float& dc, float* dgates) {
  const LstmUnit unit(cell, record);
  const float of_c = dc + of_h * unit.out.value * unit.shown.slope;
  dgates[cell.gate(0)] = of_c * (unit.fresh.value - (cell.variant->input_forget ? unit.before : 0)) * unit.in.slope;
  dgates[cell.gate(1)] = of_c * unit.before * unit.forget.slope;
  dgates[cell.gate(2)] = of_c * unit.in.value * unit.fresh.slope;
  dgates[cell.gate(3)] = of_h * unit.shown.value * unit.out.slope;
  dc = of_c * unit.forget.value;
}

void retreat_gru_unit(const Cell& cell, const float* record, float of_h, float& dh, float* dgates) {
  const Gate update = activate(cell, kGates, record[cell.gate(1)]);
  const Gate fresh = activate(cell, kCandidate, record[cell.gate(2)]);
  const float of_fresh = of_h * (1 - update.value) * fresh.slope;
  dgates[cell.gate(2)] = of_fresh;
  dgates[cell.gate(1)] = of_h * (record[cell.state(0)] - fresh.value) * update.slope;
  dh = of_h * update.value;
  if (cell.kind != CellKind::kGru) return;
  const Gate reset = reset_gate(cell, record);
  dgates[cell.gate(0)] = of_fresh * record[cell.reset_term()] * reset.slope;
  dgates[cell.gates_size()] = of_fresh * reset.value;
}

}  // namespace

void open_gru_gates(const Cell& cell, float* record) {
  for (int64_t u = 0; u < cell.hidden && cell.kind == CellKind::kGruResetFirst; ++u) {
    record[cell.reset_term() + u] = reset_gate(cell, record + u).value * record[cell.state(0) + u];
  }
}

void advance_cell(const Cell& cell, float* record, float* h, float* c) {
  for (int64_t u = 0; u < cell.hidden; ++u) {
    if (cell.is_lstm()) {
      const LstmUnit unit(cell, record + u);
      c[u] = unit.after;
      h[u] = unit.out.value * unit.shown.value;
    } else {
      h[u] = cell.is_gru() ? advance_gru_unit(cell, record + u) : activate(cell, kGates, record[u]).value;
    }
  }
}

void retreat_cell(const Cell& cell, const float* record, const float* dy, float* dh, float* dc, float* dgates) {
  for (int64_t u = 0; u < cell.hidden; ++u) {
    const float of_h = dy[u] + dh[u];
    if (cell.is_lstm()) {
      retreat_lstm_unit(cell, record + u, of_h, dc[u], dgates + u);
    } else if (cell.is_gru()) {
      retreat_gru_unit(cell, record + u, of_h, dh[u], dgates + u);
    } else {
      dgates[u] = of_h * activate(cell, kGates, record[u]).slope;
    }
  }
}

void retreat_reset_gate(const Cell& cell, const float* record, float* dh, float* dgates) {
  for (int64_t u = 0; u < cell.hidden; ++u) {
    const Gate reset = reset_gate(cell, record + u);
    const float of_term = dgates[cell.gates_size() + u];
    dgates[cell.gate(0) + u] = of_term * record[cell.state(0) + u] * reset.slope;
    dh[u] += of_term * reset.value;
  }
}

}  // namespace backflow::kernels::variant
