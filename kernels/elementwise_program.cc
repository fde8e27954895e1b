// Turns registers into slots, and shapes into broadcasts.
#include <algorithm>
#include <numeric>

#include "kernels/elementwise.h"
#include "runtime/fail.h"

namespace backflow::kernels {
namespace {

/// The program with each value written once: value i is input i, and value `inputs + s` is the result of step s.
struct Values {
  std::vector<Instruction> steps;
  std::vector<int> outputs;
};

Values number_values(int inputs, std::span<const Instruction> instructions, std::span<const int> outputs) {
  std::vector<int> held(inputs);
  std::iota(held.begin(), held.end(), 0);
  const auto read = [&](int index) {
    if (index < 0 || index >= std::ssize(held) || held[index] < 0) {
      fail("an elementwise program reads register {} before writing it", index);
    }
    return held[index];
  };
  Values values;
  const auto append = [&](const Instruction& step) {
    values.steps.push_back(step);
    return inputs + static_cast<int>(values.steps.size()) - 1;
  };
  for (Instruction step : instructions) {
    const int sources = step.function().sources;
    for (int i = 0; i < std::ssize(step.sources); ++i)
      step.sources[i] = i < sources ? read(step.sources[i]) : step.sources[0];
    if (step.destination < 0) fail("an elementwise program writes register {}", step.destination);
    if (step.destination >= std::ssize(held)) held.resize(step.destination + 1, -1);
    held[step.destination] = append(step);
  }
  for (const int output : outputs) {
    int value = read(output);
    // Each output needs a step of its own to write it.
    if (value < inputs || std::ranges::count(values.outputs, value) > 0) {
      value = append({.function = copy_function, .sources = {value, value}});
    }
    values.outputs.push_back(value);
  }
  return values;
}

}  // namespace

Broadcast::Broadcast(std::span<const int64_t> input, std::span<const int64_t> output) {
  bool repeats = false;
  for (size_t back = 1; back <= output.size(); ++back) {
    const int64_t extent = output[output.size() - back];
    if (extent == 1) continue;
    const bool this_repeats = back > input.size() || input[input.size() - back] == 1;
    if (rank > 0 && this_repeats == repeats) {
      extents[rank - 1] *= extent;
      continue;
    }
    if (rank == kMaxRank) fail("a broadcast has more than {} axes", kMaxRank);
    if (rank == 0) innermost_repeats = this_repeats;
    repeats = this_repeats;
    extents[rank++] = extent;
  }
  if (rank == 1 && !innermost_repeats) rank = 0;
}

ElementwiseProgram::ElementwiseProgram(int inputs, std::span<const Instruction> instructions,
                                       std::span<const int> outputs) {
  Values values = number_values(inputs, instructions, outputs);
  const int steps = static_cast<int>(values.steps.size());
  std::vector<int> last_read(inputs + steps, -1), slot(inputs + steps, -1);
  for (int s = 0; s < steps; ++s) {
    for (const int source : values.steps[s].sources) last_read[source] = s;
  }

  code_.inputs = inputs;
  code_.outputs = static_cast<int>(outputs.size());
  code_.last_step.assign(last_read.begin(), last_read.begin() + inputs);
  std::iota(slot.begin(), slot.begin() + inputs, 0);
  code_.slots = inputs;
  for (const int value : values.outputs) {
    slot[value] = code_.slots++;
    code_.last_step.push_back(value - inputs);
  }

  const int first_temporary = code_.slots;
  std::vector<int> free;
  for (int s = 0; s < steps; ++s) {
    Instruction& step = values.steps[s];
    for (int& source : step.sources) {
      if (last_read[source] == s && slot[source] >= first_temporary) {
        free.push_back(slot[source]);
        last_read[source] = -1;
      }
      source = slot[source];
    }
    int& result = slot[inputs + s];
    if (result < 0 && free.empty()) result = code_.slots++;
    if (result < 0) {
      result = free.back();
      free.pop_back();
    }
    step.destination = result;
    const VectorFunction function = step.function();
    code_.steps.push_back({step, function.run});
    code_.cost += function.cost;
  }
}

}  // namespace backflow::kernels
