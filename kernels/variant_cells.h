// The functions of cells.h for a cell with a variant, one unit at a time.
#pragma once

#include "kernels/cells.h"

namespace backflow::kernels::variant {

void open_gru_gates(const Cell& cell, float* record);
void advance_cell(const Cell& cell, float* record, float* h, float* c);
void retreat_cell(const Cell& cell, const float* record, const float* dy, float* dh, float* dc, float* dgates);
void retreat_reset_gate(const Cell& cell, const float* record, float* dh, float* dgates);

}  // namespace backflow::kernels::variant
