// Recurrent cells: all that one step of one sequence does between its matrix products.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "kernels/cell_activation.h"

namespace backflow::kernels {

/// A GRU applies its reset gate after the recurrent product, as in PyTorch, or else first, as by default in ONNX.
enum class CellKind : uint8_t { kTanh, kRelu, kLstm, kGru, kGruResetFirst };

/// What an activation is applied to. An Elman cell has only gates, and a GRU has no memory.
enum CellPart : uint8_t { kGates, kCandidate, kMemory };

/// How a cell departs from the usual one of its kind.
struct CellVariant {
  bool operator==(const CellVariant&) const = default;

  std::array<CellActivation, 3> activations;  ///< By CellPart.
  bool input_forget = false;                  ///< An LSTM's forget gate is 1 minus its input gate.
};

/// For the backward pass a step saves a record, in blocks of `hidden` floats: its gates after their activations, the
/// states before it, and in a GRU the reset term. That is the recurrent product which the reset gate scales or, if the
/// gate comes first, the scaled state. A variant saves its gates before their activations, whose slopes do not follow
/// from their values.
struct Cell {
  bool is_lstm() const { return kind == CellKind::kLstm; }
  bool is_gru() const { return kind == CellKind::kGru || kind == CellKind::kGruResetFirst; }
  int gate_count() const { return is_lstm() ? 4 : is_gru() ? 3 : 1; }
  int state_count() const { return is_lstm() ? 2 : 1; }
  int activation_count() const { return is_lstm() ? 3 : is_gru() ? 2 : 1; }
  int record_blocks() const { return gate_count() + state_count() + (is_gru() ? 1 : 0); }

  /// The blocks of an LSTM's input, forget, candidate and output gates, or of a GRU's reset, update and candidate.
  std::array<int, 4> gate_blocks() const {
    if (!onnx_order) return {0, 1, 2, 3};
    return is_lstm() ? std::array{0, 2, 3, 1} : is_gru() ? std::array{1, 0, 2, 3} : std::array{0, 1, 2, 3};
  }

  /// These count floats.
  int64_t gate(int i) const { return gate_blocks()[i] * hidden; }
  int64_t gates_size() const { return gate_count() * hidden; }
  int64_t state(int i) const { return gates_size() + i * hidden; }
  int64_t reset_term() const { return state(1); }
  int64_t record_size() const { return record_blocks() * hidden; }

  CellKind kind = CellKind::kTanh;
  bool onnx_order = false;  ///< The gates lie in ONNX's order, not in PyTorch's.
  int64_t hidden = 0;
  std::optional<CellVariant> variant;
};

/// Activates a GRU's reset and update gates in a record. If the reset gate comes first, it also writes the reset term.
void open_gru_gates(const Cell& cell, float* record);
/// Activates the other gates in a record, and writes the next states. Only an LSTM has `c`.
void advance_cell(const Cell& cell, float* record, float* h, float* c);

/// Writes the gradients of the gates before their activations and, after them, that of a GRU's reset term. `dh` and
/// `dc` come in as the gradients of the next states. A GRU's `dh` and an LSTM's `dc` leave as what reaches the earlier
/// state directly. A reset gate that comes first is left to retreat_reset_gate().
void retreat_cell(const Cell& cell, const float* record, const float* dy, float* dh, float* dc, float* dgates);
/// Given the gradient of the reset term after those of the gates, writes that of the gate and adds to `dh`.
void retreat_reset_gate(const Cell& cell, const float* record, float* dh, float* dgates);

}  // namespace backflow::kernels
