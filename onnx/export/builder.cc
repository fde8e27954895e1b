#include "onnx/export/builder.h"

#include <algorithm>

namespace backflow::onnx_export {
namespace {

size_t hash_of(const Step& step) {
  size_t hash = std::hash<std::string_view>()(step.type);
  for (const Wire input : step.inputs) hash = hash * 1000003 + (input ? input->id : -1);
  if (step.type == "Constant") {
    constexpr size_t kBytesHashed = 64;
    const Tensor& value = Args(step.attributes).tensor("value");
    hash += std::hash<std::string_view>()(
        {static_cast<const char*>(value.bytes()), std::min(value.byte_size(), kBytesHashed)});
  }
  return hash;
}

// A body has constants of its own, because shape inference does not see those of an enclosing one.
const Step* find_same(const Body* body, size_t hash, const Step& step, size_t output_count) {
  if (step.type.starts_with("Random")) return nullptr;
  for (; body != nullptr; body = step.inputs.empty() ? nullptr : body->parent) {
    for (auto [at, end] = body->by_work.equal_range(hash); at != end; ++at) {
      const Step& known = *at->second;
      if (known.type == step.type && known.inputs == step.inputs && known.outputs.size() == output_count &&
          same_arguments(known.attributes, step.attributes)) {
        return &known;
      }
    }
  }
  return nullptr;
}

bool is_flag(Wire wire, bool value) { return wire.constant() != nullptr && *wire.constant() == Tensor::scalar(value); }

bool same_constant(Wire a, Wire b) { return a.constant() && b.constant() && *a.constant() == *b.constant(); }

constexpr int kLoopInputsBeforeCarries = 2;

class Liveness {
 public:
  explicit Liveness(Builder& build) : live(build.wire_count()) {
    for (const Wire result : build.top().results) mark(result);
    while (!pending_.empty()) {
      const Wire wire = pending_.back();
      pending_.pop_back();
      if (wire->step != nullptr) follow(wire, *wire->step);
    }
  }

  std::vector<bool> live;

 private:
  void mark(Wire wire) {
    if (!wire || live[wire->id]) return;
    live[wire->id] = true;
    pending_.push_back(wire);
  }

  void follow(Wire wire, const Step& step) {
    if (step.bodies.empty()) {
      for (const Wire input : step.inputs) mark(input);
    } else if (step.type == "If") {
      mark(step.inputs[0]);
      for (const Body* branch : step.bodies) mark(branch->results[wire->index]);
    } else {
      const Body& body = *step.bodies[0];
      for (const Wire control : {step.inputs[0], step.inputs[1], body.results[0]}) mark(control);
      const int place = wire->index - (wire->is_argument ? kLoopInputsBeforeCarries : 0);
      if (place < 0) return;
      mark(step.outputs[place]);
      mark(body.results[place + 1]);
      if (place + kLoopInputsBeforeCarries < std::ssize(step.inputs)) {
        mark(step.inputs[place + kLoopInputsBeforeCarries]);
      }
    }
  }

  Wires pending_;
};

// Entry `first + i` goes with output i.
void keep_live(Wires& wires, size_t first, const std::vector<bool>& is_output_live) {
  size_t kept = first;
  for (size_t i = first; i < wires.size(); ++i) {
    if (is_output_live[i - first]) wires[kept++] = wires[i];
  }
  wires.resize(kept);
}

void renumber(const Wires& wires) {
  for (int i = 0; i < std::ssize(wires); ++i) wires[i]->index = i;
}

void prune(Body& body, const std::vector<bool>& live) {
  std::erase_if(body.steps, [&](Step* step) {
    std::vector<bool> keep;
    keep.reserve(step->outputs.size());
    for (const Wire output : step->outputs) keep.push_back(live[output->id]);
    if (std::find(keep.begin(), keep.end(), true) == keep.end()) return true;
    if (step->bodies.empty()) return false;
    const bool is_loop = step->type == "Loop";
    keep_live(step->outputs, 0, keep);
    renumber(step->outputs);
    if (is_loop) keep_live(step->inputs, kLoopInputsBeforeCarries, keep);
    for (Body* inner : step->bodies) {
      if (is_loop) keep_live(inner->arguments, kLoopInputsBeforeCarries, keep);
      renumber(inner->arguments);
      keep_live(inner->results, is_loop ? 1 : 0, keep);
      prune(*inner, live);
    }
    return false;
  });
}

}  // namespace

const Tensor* Wire::constant() const {
  const Step* step = (*this)->step;
  return step != nullptr && step->type == "Constant" ? &Args(step->attributes).tensor("value") : nullptr;
}

Wire Builder::add_wire(Wire::Definition definition) {
  definition.builder = this;
  definition.id = wire_count();
  return Wire(&wires_.emplace_back(definition));
}

Wire Builder::add_output(Step& step, DType dtype, bool is_sequence) {
  const auto index = static_cast<int>(step.outputs.size());
  return step.outputs.emplace_back(
      add_wire({.dtype = dtype, .step = &step, .index = index, .is_sequence = is_sequence}));
}

Body& Builder::add_body(Step& step) { return *step.bodies.emplace_back(&bodies_.emplace_back(Body{current_})); }

Wires Builder::add(std::string_view type, Wires inputs, Arguments attributes, const std::vector<DType>& dtypes) {
  while (!inputs.empty() && !inputs.back()) inputs.pop_back();
  Step wanted{.type = type, .inputs = std::move(inputs), .attributes = std::move(attributes), .source = source};
  const size_t hash = hash_of(wanted);
  if (const Step* known = find_same(current_, hash, wanted, dtypes.size())) return known->outputs;
  Step& step = steps_.emplace_back(std::move(wanted));
  const bool is_sequence = type == "SequenceEmpty" || type == "SequenceConstruct" || type == "SequenceInsert";
  for (const DType dtype : dtypes) add_output(step, dtype, is_sequence);
  current_->steps.push_back(&step);
  current_->by_work.emplace(hash, &step);
  return step.outputs;
}

Wire Builder::constant(Tensor value) {
  const DType dtype = value.dtype();
  return add("Constant", {}, {{"value", std::move(value)}}, {dtype})[0];
}

Step& Builder::start_branch(Wire condition) {
  Step& step = steps_.emplace_back(Step{.type = "If", .inputs = {condition}, .source = source});
  add_body(step);
  add_body(step);
  return step;
}

Wire Builder::add_result(Step& branch, Wire if_true, Wire if_false) {
  if (if_true == if_false) return if_true;
  if (is_flag(if_true, true) && is_flag(if_false, false)) return branch.inputs[0];
  if (same_constant(if_true, if_false)) {
    const Inside outside(*this, *branch.bodies[0]->parent);
    return constant(*if_true.constant());
  }
  branch.bodies[0]->results.push_back(if_true);
  branch.bodies[1]->results.push_back(if_false);
  return add_output(branch, if_true->dtype, if_true->is_sequence);
}

Wires Builder::branch(Wire condition, const std::function<Wires()>& then_body,
                      const std::function<Wires()>& else_body) {
  if (is_flag(condition, true)) return then_body();
  if (is_flag(condition, false)) return else_body();
  Step& step = start_branch(condition);
  std::array<Wires, 2> results;
  for (size_t side = 0; side < 2; ++side) {
    const Inside inside(*this, *step.bodies[side]);
    results[side] = side == 0 ? then_body() : else_body();
  }
  place(step);
  for (size_t i = 0; i < results[0].size(); ++i) results[0][i] = add_result(step, results[0][i], results[1][i]);
  return results[0];
}

Wires Builder::loop(Wire count, Wire condition, const Wires& initial,
                    const std::function<Trip(Wire, const Wires&)>& trip) {
  Step& step = steps_.emplace_back(Step{.type = "Loop", .inputs = {count, condition}, .source = source});
  Body& body = add_body(step);
  const auto new_argument = [&](DType dtype, bool is_sequence, const std::optional<Shape>& shape) {
    const auto index = static_cast<int>(body.arguments.size());
    return add_wire({nullptr, 0, dtype, &step, index, true, is_sequence, shape});
  };
  for (const DType dtype : {DType::kInt64, DType::kBool}) body.arguments.push_back(new_argument(dtype, false, Shape()));
  Wires carries;
  carries.reserve(initial.size());
  for (const Wire first : initial) carries.push_back(new_argument(first->dtype, first->is_sequence, {}));
  Trip given;
  {
    const Inside inside(*this, body);
    given = trip(body.arguments[0], carries);
  }
  body.results.push_back(given.go_on ? given.go_on : body.arguments[1]);

  Wires outputs = initial;
  for (size_t i = 0; i < carries.size(); ++i) {
    const Wire next = given.carries[i];
    if (next == carries[i] || next == initial[i] || same_constant(next, initial[i])) {
      if (carries[i]->shape) initial[i]->shape = carries[i]->shape;
      carries[i]->twin = initial[i].operator->();
      continue;
    }
    carries[i]->index = static_cast<int>(body.arguments.size());
    body.arguments.push_back(carries[i]);
    body.results.push_back(next);
    step.inputs.push_back(initial[i]);
    outputs[i] = add_output(step, initial[i]->dtype, initial[i]->is_sequence);
  }
  for (const Wire scanned : given.scanned) {
    body.results.push_back(scanned);
    outputs.push_back(add_output(step, scanned->dtype, false));
  }
  place(step);
  return outputs;
}

std::vector<bool> prune(Builder& build) {
  std::vector<bool> live = Liveness(build).live;
  prune(build.top(), live);
  return live;
}

}  // namespace backflow::onnx_export
