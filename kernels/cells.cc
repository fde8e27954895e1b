#include "kernels/cells.h"

#include "kernels/targets.h"
#include "kernels/variant_cells.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cells.cc"
#include <hwy/foreach_target.h>

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace backflow::kernels::HWY_NAMESPACE {
namespace {

/// One vector's worth of the units of a cell.
struct Units {
  HWY_INLINE Vector operator()(const float* block) const { return load_up_to(block + first, left); }
  HWY_INLINE void set(float* block, Vector v) const { store_up_to(v, block + first, left); }

  int64_t first, left;
};

template <class Body>
HWY_INLINE void for_units(int64_t count, const Body& body) {
  for (int64_t i = 0; i < count; i += kLanes) body(Units{i, count - i});
}

/// The derivatives, from the results.
HWY_INLINE Vector sigmoid_slope(Vector y) { return y * (splat(1) - y); }
HWY_INLINE Vector tanh_slope(Vector y) { return hn::NegMulAdd(y, y, splat(1)); }

/// Where an LSTM's gates lie.
template <class T>
struct LstmGates {
  LstmGates(const Cell& cell, T* gates)
      : in(gates + cell.gate(0)),
        forget(gates + cell.gate(1)),
        fresh(gates + cell.gate(2)),
        out(gates + cell.gate(3)) {}
  T *in, *forget, *fresh, *out;
};

template <class T>
struct GruGates {
  GruGates(const Cell& cell, T* gates)
      : reset(gates + cell.gate(0)), update(gates + cell.gate(1)), fresh(gates + cell.gate(2)) {}
  T *reset, *update, *fresh;
};

/// Writes the next memory to `c`, and its tanh to `shown`, which may be the same.
HWY_NOINLINE void remember(const Cell& cell, const float* record, float* c, float* shown) {
  const LstmGates gate(cell, record);
  const float* before = record + cell.state(1);
  for_units(cell.hidden, [&](Units at) HWY_ATTR {
    at.set(c, hn::MulAdd(at(gate.forget), at(before), at(gate.in) * at(gate.fresh)));
  });
  map_bundles<tanh>(cell.hidden, c, shown);
}

void advance_lstm(const Cell& cell, float* record, float* h, float* c) {
  const LstmGates gate(cell, record);
  for (float* block : {gate.in, gate.forget, gate.out}) map_bundles<sigmoid>(cell.hidden, block, block);
  map_bundles<tanh>(cell.hidden, gate.fresh, gate.fresh);
  remember(cell, record, c, h);
  for_units(cell.hidden, [&](Units at) HWY_ATTR { at.set(h, at(h) * at(gate.out)); });
}

void retreat_lstm(const Cell& cell, const float* record, const float* dy, const float* dh, float* dc, float* dgates) {
  const LstmGates gate(cell, record);
  const LstmGates d(cell, dgates);
  const float* before = record + cell.state(1);
  remember(cell, record, d.out, d.out);  // Cheaper than a wider record.
  for_units(cell.hidden, [&](Units at) HWY_ATTR {
    const Vector in = at(gate.in), forget = at(gate.forget), fresh = at(gate.fresh), out = at(gate.out);
    const Vector shown = at(d.out), of_h = at(dy) + at(dh);
    const Vector of_c = hn::MulAdd(of_h * out, tanh_slope(shown), at(dc));
    at.set(d.in, of_c * fresh * sigmoid_slope(in));
    at.set(d.forget, of_c * at(before) * sigmoid_slope(forget));
    at.set(d.fresh, of_c * in * tanh_slope(fresh));
    at.set(d.out, of_h * shown * sigmoid_slope(out));
    at.set(dc, of_c * forget);
  });
}

void open_gates(const Cell& cell, float* record) {
  map_bundles<sigmoid>(2 * cell.hidden, record, record);
  if (cell.kind != CellKind::kGruResetFirst) return;
  const float *reset = record + cell.gate(0), *before = record + cell.state(0);
  float* term = record + cell.reset_term();
  for_units(cell.hidden, [&](Units at) HWY_ATTR { at.set(term, at(reset) * at(before)); });
}

void advance_gru(const Cell& cell, float* record, float* h) {
  const GruGates gate(cell, record);
  const float *before = record + cell.state(0), *term = record + cell.reset_term();
  if (cell.kind == CellKind::kGru) {
    for_units(cell.hidden,
              [&](Units at) HWY_ATTR { at.set(gate.fresh, hn::MulAdd(at(gate.reset), at(term), at(gate.fresh))); });
  }
  map_bundles<tanh>(cell.hidden, gate.fresh, gate.fresh);
  for_units(cell.hidden, [&](Units at) HWY_ATTR {
    const Vector update = at(gate.update);
    at.set(h, hn::MulAdd(update, at(before), (splat(1) - update) * at(gate.fresh)));
  });
}

void retreat_gru(const Cell& cell, const float* record, const float* dy, float* dh, float* dgates) {
  const GruGates gate(cell, record);
  const GruGates d(cell, dgates);
  const float *before = record + cell.state(0), *term = record + cell.reset_term();
  float* dterm = dgates + cell.gates_size();
  const bool resets_last = cell.kind == CellKind::kGru;
  for_units(cell.hidden, [&](Units at) HWY_ATTR {
    const Vector update = at(gate.update), fresh = at(gate.fresh), of_h = at(dy) + at(dh);
    const Vector of_fresh = of_h * (splat(1) - update) * tanh_slope(fresh);
    at.set(d.fresh, of_fresh);
    at.set(d.update, of_h * (at(before) - fresh) * sigmoid_slope(update));
    at.set(dh, of_h * update);
    if (!resets_last) return;
    const Vector reset = at(gate.reset);
    at.set(d.reset, of_fresh * at(term) * sigmoid_slope(reset));
    at.set(dterm, of_fresh * reset);
  });
}

void retreat_reset(const Cell& cell, const float* record, float* dh, float* dgates) {
  const float *reset = record + cell.gate(0), *before = record + cell.state(0), *dterm = dgates + cell.gates_size();
  float* dreset = dgates + cell.gate(0);
  for_units(cell.hidden, [&](Units at) HWY_ATTR {
    at.set(dreset, at(dterm) * at(before) * sigmoid_slope(at(reset)));
    at.set(dh, hn::MulAdd(at(dterm), at(reset), at(dh)));
  });
}

void advance(const Cell& cell, float* record, float* h, float* c) {
  if (cell.is_lstm()) return advance_lstm(cell, record, h, c);
  if (cell.is_gru()) return advance_gru(cell, record, h);
  if (cell.kind == CellKind::kTanh) {
    map_bundles<tanh>(cell.hidden, record, record);
  } else {
    for_units(cell.hidden, [&](Units at) HWY_ATTR { at.set(record, relu(at(record))); });
  }
  copy_floats(cell.hidden, record, h);
}

void retreat(const Cell& cell, const float* record, const float* dy, float* dh, float* dc, float* dgates) {
  if (cell.is_lstm()) return retreat_lstm(cell, record, dy, dh, dc, dgates);
  if (cell.is_gru()) return retreat_gru(cell, record, dy, dh, dgates);
  const bool is_tanh = cell.kind == CellKind::kTanh;
  for_units(cell.hidden, [&](Units at) HWY_ATTR {
    const Vector of_h = at(dy) + at(dh), h = at(record);
    at.set(dgates, is_tanh ? of_h * tanh_slope(h) : hn::IfThenElseZero(hn::Gt(h, zero()), of_h));
  });
}

}  // namespace
}  // namespace backflow::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backflow::kernels {

HWY_EXPORT(open_gates);
HWY_EXPORT(advance);
HWY_EXPORT(retreat);
HWY_EXPORT(retreat_reset);

void open_gru_gates(const Cell& cell, float* record) {
  if (cell.variant) return variant::open_gru_gates(cell, record);
  HWY_DYNAMIC_DISPATCH(open_gates)(cell, record);
}

void advance_cell(const Cell& cell, float* record, float* h, float* c) {
  if (cell.variant) return variant::advance_cell(cell, record, h, c);
  HWY_DYNAMIC_DISPATCH(advance)(cell, record, h, c);
}

void retreat_cell(const Cell& cell, const float* record, const float* dy, float* dh, float* dc, float* dgates) {
  if (cell.variant) return variant::retreat_cell(cell, record, dy, dh, dc, dgates);
  HWY_DYNAMIC_DISPATCH(retreat)(cell, record, dy, dh, dc, dgates);
}

void retreat_reset_gate(const Cell& cell, const float* record, float* dh, float* dgates) {
  if (cell.variant) return variant::retreat_reset_gate(cell, record, dh, dgates);
  HWY_DYNAMIC_DISPATCH(retreat_reset)(cell, record, dh, dgates);
}

}  // namespace backflow::kernels
#endif
