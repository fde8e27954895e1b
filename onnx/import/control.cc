#include "onnx/import/control.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "ops/registry.h"
#include "proto/onnx_tensors.h"
#include "runtime/fail.h"

namespace backflow::onnx {
namespace {

template <class T>
std::vector<T> part(const std::vector<T>& list, size_t first, size_t count = SIZE_MAX) {
  first = std::min(first, list.size());
  return {list.begin() + first, list.begin() + first + std::min(count, list.size() - first)};
}

Names operator+(Names names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

// How the values of the trips lie in a scanned input or a scan output.
struct Axis {
  int64_t axis = 0;
  bool is_reversed = false;
};

// A scan output.
struct Stack {
  Axis along;
  Tensor if_empty;
};

// What Loop and Scan have in common.
struct Repetition {
  std::string counter;    // from 0
  std::string limit;      // of the counter, if there is one
  std::string condition;  // one of the carries, if there is one
  Names carries;          // They hold their first values already.
  std::vector<Stack> stacks;
  std::function<Names(Net&)> body;  // Gives the next values of the carries, and then one for each stack.
  Names outputs;                    // In the same order. Those that are empty or missing are not made.
  bool runs_to_limit = false;
};

// After no trips, only the body's declaration says what a scan output would have been. Free dimensions become 0.
Tensor empty_stack(const pb::ValueInfoProto& declared, int64_t axis) {
  const pb::TypeProto::Tensor& type = declared.type().tensor_type();
  std::vector<int64_t> dims;
  for (const auto& dim : type.shape().dim()) dims.push_back(std::max<int64_t>(dim.dim_value(), 0));
  const int64_t rank = type.has_shape() ? std::ssize(dims) + 1 : Shape::kMaxRank;
  if (axis < -rank || axis >= rank) fail("the scan output {} has no axis {}", quote(declared.name()), axis);
  if (!type.has_shape()) dims.resize(axis < 0 ? -axis - 1 : axis);
  dims.insert(axis < 0 ? dims.end() + (axis + 1) : dims.begin() + axis, 0);
  return Tensor::zeros(type.elem_type() == 0 ? DType::kFloat32 : from_onnx_type(type.elem_type()), Shape(dims));
}

class Control {
 public:
  Control(Reader& reader, const Call& call) : reader_(reader), call_(call) {}

  void read_if(Net& net) {
    allow_only({"then_branch", "else_branch"});
    if (call_.inputs.size() != 1) fail("it takes 1 input, but has {}", call_.inputs.size());
    const auto branch = [&](std::string_view role) {
      return [&, role](Net& subnet) {
        const Names results = reader_.read_subgraph(subgraph(role), {}, call_, subnet);
        require_outputs(results.size(), role);
        for (size_t i = 0; i < call_.outputs.size(); ++i) assign(subnet, results[i], call_.outputs[i]);
      };
    };
    finish(net.add_if(call_.inputs[0], branch("then_branch"), branch("else_branch")));
  }

  void read_loop(Net& net) {
    allow_only({"body"});
    const Names initial = required(part(call_.inputs, 2));
    const Names arguments = body_arguments(2 + initial.size());
    // The body says whether it takes the counter and the condition as scalars or as vectors of one element.
    const auto is_vector = [&](int input) {
      return subgraph("body").proto->g().input(input).type().tensor_type().shape().dim_size() > 0;
    };
    const std::string counter = is_vector(0) ? fresh("trip") : arguments[0];
    const auto read_body = [&](Net& body) {
      if (is_vector(0)) assign_as_vector(body, counter, arguments[0]);
      return reader_.read_subgraph(subgraph("body"), arguments, call_, body);
    };
    Repetition loop{.counter = counter,
                    .limit = call_.inputs.empty() ? "" : call_.inputs[0],
                    .condition = arguments[1],
                    .carries = part(arguments, 1),
                    .stacks = stacks(1 + initial.size(), {}, {}),
                    .body = read_body,
                    .outputs = Names(1) + call_.outputs};
    require_outputs(initial.size() + loop.stacks.size(), "body");
    if (call_.inputs.size() > 1 && !call_.inputs[1].empty()) {
      assign(net, call_.inputs[1], loop.condition);
    } else {
      add(net, "Constant", {}, {loop.condition}, {{"value", Tensor::scalar(true)}});
    }
    if (is_vector(1)) assign_as_vector(net, loop.condition, loop.condition);
    for (size_t i = 0; i < initial.size(); ++i) assign(net, initial[i], arguments[2 + i]);
    repeat(net, loop);
  }

  void read_scan(Net& net) {
    const bool has_batch = call_.opset < 9;
    if (has_batch) {
      allow_only({"body", "num_scan_inputs", "directions"});
      if (!call_.inputs.empty() && !call_.inputs[0].empty()) fail("its input sequence_lens is not supported");
    } else {
      allow_only({"body", "num_scan_inputs", "scan_input_axes", "scan_input_directions", "scan_output_axes",
                  "scan_output_directions"});
    }
    const Names inputs = required(part(call_.inputs, has_batch ? 1 : 0));
    const int64_t scanned = attribute("num_scan_inputs").proto->i();
    if (scanned < 1 || scanned > std::ssize(inputs)) fail("it cannot scan {} of {} inputs", scanned, inputs.size());
    const size_t states = inputs.size() - scanned;
    const Names arguments = body_arguments(inputs.size());
    const std::vector<Axis> input_axes =
        axes(scanned, "scan_input_axes", has_batch ? "directions" : "scan_input_directions");
    const Repetition steps{
        .stacks = stacks(states, "scan_output_axes", "scan_output_directions"),
        .body = [&](Net& body) { return reader_.read_subgraph(subgraph("body"), arguments, call_, body); },
        .outputs = call_.outputs};
    require_outputs(states + steps.stacks.size(), "body");
    if (!has_batch) return scan(net, steps, inputs, input_axes, arguments);

    // In opset 8 every input and output has a batch axis first, which is a scan without states around the other.
    const Names rows = fresh_names("row", inputs.size());
    Repetition batch{.outputs = call_.outputs};
    for (size_t i = 0; i < states + steps.stacks.size(); ++i) {
      const Tensor row = empty_stack(subgraph("body").proto->g().output(static_cast<int>(i)), 0);
      std::vector<int64_t> dims(row.shape().begin(), row.shape().end());
      if (i >= states) dims.insert(dims.begin(), 0);
      batch.stacks.push_back({.if_empty = row.reshaped(Shape(dims))});
    }
    batch.body = [&](Net& body) {
      Repetition of_row = steps;
      of_row.outputs = fresh_names("result", batch.stacks.size());
      scan(body, of_row, rows, input_axes, arguments);
      return of_row.outputs;
    };
    scan(net, batch, inputs, std::vector<Axis>(inputs.size()), rows);
  }

 private:
  void allow_only(std::initializer_list<std::string_view> names) const {
    for (const auto& entry : call_.attributes) {
      if (std::ranges::find(names, entry.first) == names.end()) fail("it has no attribute {}", quote(entry.first));
    }
  }

  const Attribute& attribute(std::string_view name) const {
    const auto found = call_.attributes.find(name);
    if (found == call_.attributes.end()) fail("the attribute {} is missing", quote(name));
    return found->second;
  }

  const Attribute& subgraph(std::string_view name) const {
    if (!attribute(name).proto->has_g()) fail("the attribute {} must be a graph", quote(name));
    return attribute(name);
  }

  static Names required(Names inputs) {
    if (std::ranges::any_of(inputs, &std::string::empty)) fail("a carried or scanned input is left out");
    return inputs;
  }

  void require_outputs(size_t count, std::string_view role) const {
    if (count < call_.outputs.size()) fail("it has {} outputs, but its {} gives {}", call_.outputs.size(), role, count);
  }

  // The blobs of the body's first inputs.
  Names body_arguments(size_t count) {
    const pb::GraphProto& body = subgraph("body").proto->g();
    if (size_t(body.input_size()) < count) fail("its body must have {} inputs, but has {}", count, body.input_size());
    Names blobs(count);
    for (size_t i = 0; i < count; ++i) blobs[i] = reader_.claim(body.input(static_cast<int>(i)).name());
    return blobs;
  }

  std::vector<Axis> axes(size_t count, std::string_view axes_name, std::string_view directions_name) const {
    const auto entry = [&](std::string_view name, size_t i) -> int64_t {
      if (!call_.attributes.contains(name)) return 0;
      const auto& list = attribute(name).proto->ints();
      if (size_t(list.size()) != count) fail("{} must have {} entries, but has {}", name, count, list.size());
      return list[static_cast<int>(i)];
    };
    std::vector<Axis> result(count);
    for (size_t i = 0; i < count; ++i) {
      const int64_t direction = entry(directions_name, i);
      if (direction != 0 && direction != 1) fail("{} must hold 0 or 1, not {}", directions_name, direction);
      result[i] = {entry(axes_name, i), direction == 1};
    }
    return result;
  }

  // For the body's outputs after those that are carried.
  std::vector<Stack> stacks(size_t carried, std::string_view axes_name, std::string_view directions_name) const {
    const auto& outputs = subgraph("body").proto->g().output();
    const size_t count = outputs.size();
    if (count < carried) fail("its body must have at least {} outputs, but has {}", carried, count);
    std::vector<Stack> result;
    for (const Axis along : axes(count - carried, axes_name, directions_name)) {
      result.push_back({along, empty_stack(outputs[static_cast<int>(carried + result.size())], along.axis)});
    }
    return result;
  }

  std::string fresh(std::string_view role) {
    return reader_.fresh(
        fmt::format("{}/{}", call_.outputs.empty() ? call_.node.op_type() : call_.outputs.back(), role));
  }

  Names fresh_names(std::string_view role, size_t count) {
    Names names(count);
    for (std::string& name : names) name = fresh(role);
    return names;
  }

  // Most of what its subnets write is their own affair.
  void finish(Operator& construct) const { stamp(construct).outputs.clear(); }

  Operator& stamp(Operator& op) const {
    op.name = call_.node.name();
    op.scope = call_.scope;
    return op;
  }

  // Appends a primitive, and returns its first output.
  std::string add(Net& net, const char* type, Names inputs, Names outputs, Arguments arguments = {}) const {
    Operator& op = stamp(net.add(type, std::move(inputs), std::move(outputs), std::move(arguments)));
    op.domain = kPrimitiveDomain;
    return op.outputs[0];
  }

  void assign(Net& net, const std::string& from, const std::string& to) const {
    if (!to.empty() && from != to) add(net, "Identity", {from}, {to});
    reader_.type_like(to, from);
  }

  void assign_as_vector(Net& net, const std::string& from, const std::string& to) {
    const std::string shape = add(net, "Constant", {}, {fresh("shape")}, {{"value", Tensor::from<int64_t>({1}, {1})}});
    add(net, "Reshape", {from, shape}, {to});
  }

  // All at once: a value may be one of the carries that change.
  void update(Net& net, const Names& carries, Names values) {
    const std::unordered_set<std::string_view> changing(carries.begin(), carries.end());
    for (size_t i = 0; i < carries.size(); ++i) {
      if (values[i] == carries[i] || !changing.contains(values[i])) continue;
      values[i] = add(net, "Identity", {values[i]}, {fresh("previous")});
    }
    for (size_t i = 0; i < carries.size(); ++i) assign(net, values[i], carries[i]);
  }

  void repeat(Net& net, const Repetition& loop) {
    const auto output = [&](size_t i) { return i < loop.outputs.size() ? loop.outputs[i] : std::string(); };
    const size_t carried = loop.carries.size();
    add(net, "Constant", {}, {loop.counter}, {{"value", Tensor::scalar<int64_t>(0)}});
    const std::string one = add(net, "Constant", {}, {fresh("one")}, {{"value", Tensor::scalar<int64_t>(1)}});
    Names tapes(loop.stacks.size());
    for (size_t i = 0; i < tapes.size(); ++i) {
      if (!output(carried + i).empty()) tapes[i] = add(net, "NewTape", {}, {fresh("trips")});
    }
    const auto write_body = [&](Net& body) {
      const Names results = loop.body(body);
      for (size_t i = 0; i < tapes.size(); ++i) {
        if (!tapes[i].empty()) add(body, "Push", {tapes[i], results[carried + i]}, {tapes[i]});
        reader_.type_like(output(carried + i), results[carried + i]);
      }
      update(body, loop.carries, results);
      add(body, "Add", {loop.counter, one}, {loop.counter});
    };
    if (loop.limit.empty()) {
      finish(net.add_while(loop.condition, write_body));
    } else {
      const std::string again = fresh("again");
      const auto write_test = [&](Net& test) {
        add(test, "Less", {loop.counter, loop.limit}, {again});
        if (!loop.condition.empty()) add(test, "And", {again, loop.condition}, {again});
      };
      finish(net.add_while(again, write_test, write_body));
    }
    for (size_t i = 0; i < carried; ++i) assign(net, loop.carries[i], output(i));
    // A plan knows the value of a Scan's limit, and so the shapes of its outputs.
    const std::string& trips = loop.runs_to_limit ? loop.limit : loop.counter;
    for (size_t i = 0; i < tapes.size(); ++i) {
      if (tapes[i].empty()) continue;
      const auto& [along, if_empty] = loop.stacks[i];
      const std::string empty = add(net, "Constant", {}, {fresh("empty")}, {{"value", if_empty}});
      add(net, "TapeJoin", {tapes[i], trips, empty}, {output(carried + i)},
          {{"axis", along.axis}, {"reverse", along.is_reversed}});
    }
  }

  // The last inputs are scanned, and the others are states. The body finds both in `arguments`. Each scanned input is
  // split beforehand, so that a trip of the backward pass makes only the gradient of its own slice.
  void scan(Net& net, Repetition loop, const Names& inputs, const std::vector<Axis>& along, const Names& arguments) {
    const size_t states = inputs.size() - along.size();
    const std::string shape = add(net, "Shape", {inputs[states]}, {fresh("shape")});
    const std::string extent = add(net, "Extents", {shape}, {fresh("extent")}, {{"axis", along[0].axis}});
    loop.limit = add(net, "Squeeze", {extent}, {fresh("length")});
    loop.runs_to_limit = true;
    loop.counter = fresh("trip");
    loop.carries = part(arguments, 0, states);
    for (size_t i = 0; i < states; ++i) assign(net, inputs[i], arguments[i]);
    const Names tapes = fresh_names("slices", along.size());
    for (size_t i = 0; i < tapes.size(); ++i) {
      add(net, "TapeSplit", {inputs[states + i], loop.limit}, {tapes[i]},
          {{"axis", along[i].axis}, {"reverse", !along[i].is_reversed}});
      reader_.type_like(arguments[states + i], inputs[states + i]);
    }
    loop.body = [&, step = loop.body](Net& body) {
      for (size_t i = 0; i < tapes.size(); ++i) add(body, "Pop", {tapes[i]}, {tapes[i], arguments[states + i]});
      return step(body);
    };
    repeat(net, loop);
  }

  Reader& reader_;
  const Call& call_;
};

}  // namespace

void read_control(Reader& reader, const Call& call, Net& net) {
  Control control(reader, call);
  const std::string& type = call.node.op_type();
  type == "If" ? control.read_if(net) : type == "Loop" ? control.read_loop(net) : control.read_scan(net);
}

}  // namespace backflow::onnx
