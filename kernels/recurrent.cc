// Only the recurrent product must wait for the step before. All others are done for every row at once.
#include "kernels/recurrent.h"

#include "kernels/gemm.h"
#include "kernels/reduce.h"
#include "kernels/work.h"

namespace backflow::kernels {
namespace {

/// The sequences of one task: every `stride`th by rank, which gives each task nearly the same work at every step.
/// Sequences do not meet, so tasks need not wait for each other.
struct Share {
  int64_t rank(int64_t i) const { return first + i * stride; }
  int64_t count_below(int64_t ranks) const { return divide_up(ranks - first, stride); }

  int64_t first, stride;
};

template <class Body>
void for_shares(const Schedule& schedule, const Cell& cell, const Body& body) {
  const int64_t tasks = task_count(schedule.rows() * cell.gates_size() * (cell.hidden / 8 + 8), schedule.batch());
  parallel_for(tasks, [&](int64_t task) { body(Share{task, tasks}); });
}

/// A product with some rows of r, which are packed once for all steps if there are several.
class StepProduct {
 public:
  StepProduct(const Schedule& schedule, const Gemm& product, const float* r, Scratch<float>& memory)
      : product_(product), r_(r), is_packed_(schedule.steps() > 1 && product.n > 0 && product.k > 0) {
    if (!is_packed_) return;
    float* packed = memory.reserve(packed_b_size(product));
    pack_b(product, r, packed);
    r_ = packed;
  }

  void operator()(int64_t rows, const float* a, int64_t lda, float* c, int64_t ldc, bool adds,
                  const float* bias = nullptr) const {
    stop_if_cancelled();
    Gemm product = product_;
    product.m = rows;
    product.lda = lda;
    product.ldc = product.ld_addend = ldc;
    (is_packed_ ? gemm_packed<float>
                : gemm<float>)(product, {.a = a, .b = r_, .c = c, .bias = bias, .addend = adds ? c : nullptr});
  }

 private:
  Gemm product_;
  const float* r_;
  bool is_packed_;
};

/// The gates that take the state as it is. A GRU's candidate, which comes last, has a product of its own.
int64_t plain_gates(const Cell& cell) { return cell.is_gru() ? 2 * cell.hidden : cell.gates_size(); }

/// Memory of the calling thread, which its tasks share.
struct Memory {
  Scratch<float> plain, candidate, rows, bias, dgates;
};

Memory& memory() {
  thread_local Memory memory;
  return memory;
}

/// x in the order of the schedule.
const float* rows_of_x(const Schedule& schedule, const RecurrentInputs& in) {
  if (schedule.is_in_place()) return in.x;
  float* rows = memory().rows.reserve(schedule.rows() * in.width);
  for_ranges(schedule.rows(), schedule.rows() * in.width, 1, [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) {
      std::copy_n(in.x + schedule.place(row) * in.width, in.width, rows + row * in.width);
    }
  });
  return rows;
}

void clear_padding(const Schedule& schedule, Share share, int64_t width, float* data) {
  for (int64_t rank = share.first; rank < schedule.batch(); rank += share.stride) {
    for (int64_t time = schedule.length(rank); time < schedule.padded_steps(); ++time) {
      std::fill_n(data + (time * schedule.batch() + schedule.sequence(rank)) * width, width, 0.0f);
    }
  }
}

/// Starts the gates of every record with the input's share, and the biases that do not wait for a reset gate.
void project_input(const Schedule& schedule, const RecurrentInputs& in, float* records) {
  const int64_t gates = in.cell.gates_size();
  const int64_t joint = in.cell.kind == CellKind::kGru ? plain_gates(in.cell) : gates;
  float* bias = memory().bias.reserve(gates);
  for (int64_t i = 0; i < gates; ++i) bias[i] = i < joint ? in.b[i] + in.b[gates + i] : in.b[i];
  gemm({.m = schedule.rows(), .n = gates, .k = in.width, .transpose_b = true, .ldc = in.cell.record_size()},
       {.a = rows_of_x(schedule, in), .b = in.w, .c = records, .bias = bias});
}

/// What the weights and x get, given the gradients of the gates of every row, which lie `stride` apart.
void finish_gradients(const Schedule& schedule, const RecurrentInputs& in, const RecurrentGradients& g,
                      const float* dgates, int64_t stride) {
  const Cell& cell = in.cell;
  const int64_t rows = schedule.rows(), hidden = cell.hidden, gates = cell.gates_size(), plain = plain_gates(cell);
  // What leaves the candidate's recurrent product, and what enters it.
  const int64_t result = cell.kind == CellKind::kGru ? gates : plain;
  const int64_t operand = cell.kind == CellKind::kGru ? cell.state(0) : cell.reset_term();

  if (g.dr != nullptr) {
    Gemm product{.m = plain, .n = hidden, .k = rows, .transpose_a = true, .lda = stride, .ldb = cell.record_size()};
    gemm(product, {.a = dgates, .b = g.records + cell.state(0), .c = g.dr});
    product.m = gates - plain;
    if (cell.is_gru()) gemm(product, {.a = dgates + result, .b = g.records + operand, .c = g.dr + plain * hidden});
  }
  if (g.dw != nullptr) {
    gemm({.m = gates, .n = in.width, .k = rows, .transpose_a = true, .lda = stride},
         {.a = dgates, .b = rows_of_x(schedule, in), .c = g.dw});
  }
  if (g.db != nullptr) {
    float* sums = memory().bias.reserve(stride);
    sum_middle(1, rows, stride, 1, dgates, sums);
    std::copy_n(sums, gates, g.db);
    std::copy_n(sums, plain, g.db + gates);
    std::copy_n(sums + result, gates - plain, g.db + gates + plain);
  }
  if (g.dx != nullptr) {
    float* dx = schedule.is_in_place() ? g.dx : memory().rows.reserve(rows * in.width);
    gemm({.m = rows, .n = in.width, .k = gates, .lda = stride}, {.a = dgates, .b = in.w, .c = dx});
    for_ranges(schedule.is_in_place() ? 0 : rows, rows * in.width, 1, [&](Range range) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        std::copy_n(dx + row * in.width, in.width, g.dx + schedule.place(row) * in.width);
      }
    });
  }
}

}  // namespace

void recurrent(const Schedule& schedule, const RecurrentInputs& in, const RecurrentOutputs& out) {
  const Cell& cell = in.cell;
  const int64_t hidden = cell.hidden, size = cell.record_size(), gates = cell.gates_size(), plain = plain_gates(cell);
  project_input(schedule, in, out.records);
  const StepProduct to_plain(schedule, {.n = plain, .k = hidden, .transpose_b = true}, in.r, memory().plain);
  const StepProduct to_candidate(schedule, {.n = gates - plain, .k = hidden, .transpose_b = true},
                                 in.r + plain * hidden, memory().candidate);

  // The states before a step lie in its record, and those after the last in the outputs.
  const auto state_before = [&](int64_t step, int64_t rank, int i) -> float* {
    if (i == cell.state_count()) return nullptr;
    if (step == schedule.length(rank)) return out.states[i] + schedule.sequence(rank) * hidden;
    return out.records + schedule.row(step, rank) * size + cell.state(i);
  };
  for_shares(schedule, cell, [&](Share share) {
    for (int64_t rank = share.first; rank < schedule.batch(); rank += share.stride) {
      for (int i = 0; i < cell.state_count(); ++i) {
        std::copy_n(in.states[i] + schedule.sequence(rank) * hidden, hidden, state_before(0, rank, i));
      }
    }
    const int64_t ld = share.stride * size;
    for (int64_t step = 0; step < schedule.steps() && schedule.running(step) > share.first; ++step) {
      const int64_t count = share.count_below(schedule.running(step));
      float* const records = out.records + schedule.row(step, share.first) * size;
      to_plain(count, records + cell.state(0), ld, records, ld, true);
      for (int64_t i = 0; i < count && cell.is_gru(); ++i) open_gru_gates(cell, records + i * ld);
      if (cell.kind == CellKind::kGru) {
        to_candidate(count, records + cell.state(0), ld, records + cell.reset_term(), ld, false, in.b + gates + plain);
      } else if (cell.kind == CellKind::kGruResetFirst) {
        to_candidate(count, records + cell.reset_term(), ld, records + plain, ld, true);
      }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t rank = share.rank(i);
        float* h = state_before(step + 1, rank, 0);
        advance_cell(cell, records + i * ld, h, state_before(step + 1, rank, 1));
        std::copy_n(h, hidden, out.y + schedule.place(schedule.row(step, rank)) * hidden);
      }
    }
    clear_padding(schedule, share, hidden, out.y);
  });
}

void recurrent_gradient(const Schedule& schedule, const RecurrentInputs& in, const RecurrentGradients& gradients) {
  const Cell& cell = in.cell;
  const int64_t hidden = cell.hidden, size = cell.record_size(), gates = cell.gates_size(), plain = plain_gates(cell);
  const StepProduct from_plain(schedule, {.n = hidden, .k = plain}, in.r, memory().plain);
  const StepProduct from_candidate(schedule, {.n = hidden, .k = gates - plain}, in.r + plain * hidden,
                                   memory().candidate);
  // An odd number of cache lines to a row keeps the rows from evicting one another.
  const int64_t used = gates + (cell.is_gru() ? hidden : 0), stride = (divide_up(used, kLineFloats) | 1) * kLineFloats;
  float* const all_dgates = memory().dgates.reserve((schedule.rows() + 1) * stride);

  for_shares(schedule, cell, [&](Share share) {
    thread_local Scratch<float> carried;
    const int64_t sequences = share.count_below(schedule.batch()), ld = share.stride * stride;
    float* const dh = carried.reserve(2 * sequences * hidden);
    const auto dstate = [&](int64_t i, int state) { return dh + (state * sequences + i) * hidden; };
    for (int64_t i = 0; i < sequences; ++i) {
      for (int state = 0; state < cell.state_count(); ++state) {
        std::copy_n(gradients.dlast[state] + schedule.sequence(share.rank(i)) * hidden, hidden, dstate(i, state));
      }
    }
    for (int64_t step = sequences == 0 ? 0 : schedule.length(share.first); step-- > 0;) {
      const int64_t count = share.count_below(schedule.running(step)), first = schedule.row(step, share.first);
      float* const dgates = all_dgates + first * stride;
      const auto record = [&](int64_t i) { return gradients.records + (first + i * share.stride) * size; };
      for (int64_t i = 0; i < count; ++i) {
        const float* dy = gradients.dy + schedule.place(first + i * share.stride) * hidden;
        retreat_cell(cell, record(i), dy, dstate(i, 0), dstate(i, 1), dgates + i * ld);
        std::fill_n(dgates + i * ld + used, stride - used, 0.0f);
      }
      if (cell.kind == CellKind::kGruResetFirst) {
        from_candidate(count, dgates + plain, ld, dgates + gates, ld, false);
        for (int64_t i = 0; i < count; ++i) retreat_reset_gate(cell, record(i), dstate(i, 0), dgates + i * ld);
      }
      if (step == 0 && gradients.dstates[0] == nullptr) break;
      if (cell.kind == CellKind::kGru) from_candidate(count, dgates + gates, ld, dh, hidden, true);
      from_plain(count, dgates, ld, dh, hidden, cell.is_gru());
    }
    for (int state = 0; state < cell.state_count(); ++state) {
      for (int64_t i = 0; i < sequences && gradients.dstates[state] != nullptr; ++i) {
        std::copy_n(dstate(i, state), hidden, gradients.dstates[state] + schedule.sequence(share.rank(i)) * hidden);
      }
    }
    if (gradients.dx != nullptr) clear_padding(schedule, share, in.width, gradients.dx);
  });
  finish_gradients(schedule, in, gradients, all_dgates, stride);
}

}  // namespace backflow::kernels
