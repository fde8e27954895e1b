#include "exec/prologue.h"

#include <algorithm>
#include <ranges>

#include "ops/primitives.h"
#include "passes/fused.h"
#include "passes/passes.h"

namespace backflow {
namespace {

std::vector<Tensor> run_once(const Launch& launch, std::span<const Tensor> inputs) {
  std::vector<Tensor> outputs;
  outputs.reserve(launch.types.size());
  for (const Type& type : launch.types) outputs.push_back(Tensor::uninitialized(type.dtype, type.shape));
  std::vector<const void*> in(inputs.size());
  std::vector<void*> out(outputs.size());
  std::ranges::transform(inputs, in.begin(), &Tensor::bytes);
  std::ranges::transform(outputs, out.begin(), &Tensor::mutable_bytes);
  launch.kernel({in.data(), out.data()});
  return outputs;
}

}  // namespace

// The prologue of one graph.
class Prologue::Run {
 public:
  Run(Prologue& prologue, Share& share, Graph& graph, Types& types, const FixedInputs& inputs)
      : prologue_(prologue),
        weights_(prologue.weights_),
        share_(share),
        graph_(graph),
        types_(types),
        fixed_(graph, types, inputs),
        numbers_(graph.value_count()) {}

  void replace_by_constants() {
    find_wanted();
    if (wanted_.empty()) return;
    number_terms();
    for (const Node* node : nodes_to_run()) run(*node);
    std::vector<Value> constants(graph_.value_count());
    auto& nodes = graph_.top().nodes;
    const auto old_count = std::ssize(nodes);
    const Graph::Appending appending(graph_.top(), nullptr);
    for (const Value value : wanted_) {
      const Value made = constants[value->id] = constant(graph_, tensor_of(value));
      made->name = value->name;
      types_.infer(*made->node);
    }
    std::rotate(nodes.begin(), nodes.begin() + old_count, nodes.end());
    for_each_read([&](Value& value) { value = constants[value->id] ? constants[value->id] : value; });
    remove_dead_code(graph_);
    types_.infer_all();
  }

 private:
  struct Term {
    std::optional<Tensor> tensor;
    bool is_wanted = false;
    int reads_left = 0;
    int weight = -1;  // whose elements it has, in the order that `moves` give them
    std::vector<Launch> moves;
  };

  bool is_early(const Node& node) const {
    return !node.outputs.empty() && std::ranges::all_of(node.outputs, [&](Value out) { return fixed_.is_fixed(out); });
  }
  bool is_known(Value value) const { return types_.constant(value) != nullptr; }
  bool is_weight(Value value) const { return value->node == nullptr && !is_known(value); }

  // Those by a node that is left to each run, or by a block as its result.
  template <class Visit>
  void for_each_read(const Visit& visit) {
    for_each_node(graph_.top(), [&](Node& node) {
      if (is_early(node) && fixed_.comes_of_weights(node.output())) return;
      std::ranges::for_each(node.inputs, visit);
      for (Block* region : node.regions) std::ranges::for_each(region->results, visit);
    });
    std::ranges::for_each(graph_.top().results, visit);
  }

  // Also lists, in order, the nodes that the wanted values depend on.
  void find_wanted() {
    std::vector<bool> is_needed(graph_.value_count());
    for_each_read([&](Value value) {
      if (!fixed_.comes_of_weights(value) || is_needed[value->id]) return;
      if (is_weight(value) && !weights_.has_stand_in(value->index)) return;
      is_needed[value->id] = true;
      wanted_.push_back(value);
    });
    std::vector<const Node*> early;
    for_each_node(graph_.top(), [&](const Node& node) { is_early(node) ? early.push_back(&node) : void(); });
    for (const Node* node : std::views::reverse(early)) {
      if (std::ranges::none_of(node->outputs, [&](Value out) { return is_needed[out->id]; })) continue;
      nodes_.push_back(node);
      for (const Value input : node->inputs) is_needed[input->id] = is_needed[input->id] || !is_known(input);
    }
    std::ranges::reverse(nodes_);
    for (const Value argument : graph_.top().arguments) {
      if (is_needed[argument->id]) share_.reliances.push_back(weights_.reliance(argument->index, true));
    }
  }

  void number_terms() {
    for (const Value argument : graph_.top().arguments) {
      numbers_[argument->id] = -1 - argument->index;
      term(argument).weight = argument->index;
    }
    for (const Node* node : nodes_) {
      Formula formula{node->primitive, node->arguments, {}, node->outputs.size()};
      for (const Value input : node->inputs) {
        if (is_known(input))
          numbers_[input->id] = prologue_.number({&kConstant, {{"value", *types_.constant(input)}}, {}, 1});
        formula.terms.push_back(numbers_[input->id]);
      }
      const int first = prologue_.number(std::move(formula));
      for (const Value output : node->outputs) numbers_[output->id] = first + output->index;
    }
    for (const Value value : wanted_) term(value).is_wanted = true;
  }

  // Leaves out those whose results another plan has, and all but the first of any that are alike.
  std::vector<const Node*> nodes_to_run() {
    std::vector<const Node*> distinct, missing;
    std::unordered_map<int, const Node*> firsts;
    for (const Node* node : nodes_) {
      if (firsts.try_emplace(numbers_[node->output()->id], node).second) distinct.push_back(node);
    }
    for (const Node* node : std::views::reverse(distinct)) {
      bool must_run = false;
      for (const Value output : node->outputs) {
        Term& made = term(output);
        if (!made.is_wanted && made.reads_left == 0) continue;
        std::shared_ptr<const Tensor> earlier = prologue_.results_[numbers_[output->id]].lock();
        must_run |= earlier == nullptr;
        if (earlier == nullptr) continue;
        made.tensor = *earlier;
        if (made.is_wanted) share_.results.push_back(std::move(earlier));
      }
      if (!must_run) continue;
      missing.push_back(node);
      for (const Value input : node->inputs) ++term(input).reads_left;
    }
    std::ranges::reverse(missing);
    return missing;
  }

  // Lets go of each value at its last read, so that the peak is one weight above what stays.
  void run(const Node& node) {
    // A few numbers get the bits that folding or the small tier would give them.
    const auto is_small = [&](Value value) { return types_[value].shape.size() <= kMostUnrolled; };
    const bool is_plain = node.primitive->reference != never_called && std::ranges::all_of(node.outputs, is_small);
    const Launch launch = is_plain ? Launch() : prepare_launch(node, types_);
    std::vector<Tensor> outputs = evaluate(node, launch);
    if (const bool is_view = node.primitive->has(kView);
        is_view || (node.primitive->has(kRearranges) && launch.kernel)) {
      Term& made = term(node.output());
      made.weight = term(node.inputs[0]).weight;
      made.moves = term(node.inputs[0]).moves;
      if (!is_view) made.moves.push_back(launch);
    }
    for (const Value output : node.outputs) {
      Term& made = term(output);
      if (made.tensor || (!made.is_wanted && made.reads_left == 0)) continue;
      made.tensor = std::move(outputs[output->index]);
      if (!made.is_wanted) continue;
      const auto& result = share_.results.emplace_back(std::make_shared<const Tensor>(*made.tensor));
      prologue_.results_[numbers_[output->id]] = result;
      if (made.weight >= 0 && !made.moves.empty()) weights_.note_rearranged(made.weight, result, made.moves);
    }
    for (const Value input : node.inputs) {
      Term& read = term(input);
      if (--read.reads_left > 0 || read.is_wanted) continue;
      read.tensor.reset();
      if (read.weight >= 0) weights_.let_go(read.weight);
    }
  }

  std::vector<Tensor> evaluate(const Node& node, const Launch& launch) {
    std::vector<Tensor> inputs;
    for (const Value input : node.inputs) inputs.push_back(tensor_of(input));
    if (node.primitive->has(kView)) return {inputs[0].reshaped(types_[node.output()].shape)};
    if (launch.kernel) return run_once(launch, inputs);
    std::vector<Blob> blobs(inputs.begin(), inputs.end()), results(node.outputs.size());
    Evaluator().evaluate(node, blobs, results);
    std::vector<Tensor> outputs;
    outputs.reserve(results.size());
    for (const Blob& result : results) outputs.push_back(result.tensor());
    return outputs;
  }

  Term& term(Value value) { return terms_[numbers_[value->id]]; }

  Tensor tensor_of(Value value) {
    if (is_known(value)) return *types_.constant(value);
    Term& found = term(value);
    if (is_weight(value) && !found.tensor) found.tensor = weights_.value(value->index);
    return *found.tensor;
  }

  Prologue& prologue_;
  Weights& weights_;
  Share& share_;
  Graph& graph_;
  Types& types_;
  const FixedValues fixed_;
  std::vector<Value> wanted_;       // what the runs read
  std::vector<const Node*> nodes_;  // what makes them
  std::vector<int> numbers_;        // by value
  std::unordered_map<int, Term> terms_;
};

FixedInputs Prologue::for_inputs(std::span<const Blob* const> inputs, Share& share) {
  FixedInputs fixed{.holdings = weights_.holdings(inputs)};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (fixed.holdings[i] == FixedInputs::Holding::kNone && weights_.has_stand_in(i))
      share.reliances.push_back(weights_.reliance(i, false));
  }
  if (std::ranges::count(fixed.holdings, FixedInputs::Holding::kNone) == std::ssize(inputs)) return {};
  fixed.run_prologue = [this, &share, holdings = fixed](Graph& graph, Types& types) {
    Run(*this, share, graph, types, holdings).replace_by_constants();
  };
  return fixed;
}

int Prologue::number(Formula formula) {
  const size_t count = formula.output_count;
  const auto [entry, is_new] = numbers_.try_emplace(std::move(formula), static_cast<int>(results_.size()));
  if (is_new) results_.resize(results_.size() + count);
  return entry->second;
}

bool Prologue::Formula::operator==(const Formula& other) const {
  return primitive == other.primitive && terms == other.terms && output_count == other.output_count &&
         same_arguments(arguments, other.arguments);
}

size_t Prologue::FormulaHash::operator()(const Formula& formula) const {
  size_t hash = std::hash<const void*>()(formula.primitive);
  for (const int term : formula.terms) hash = hash * 1000003 + term;
  return formula.primitive == &kConstant ? hash_of_constant(formula.arguments) : hash;
}

}  // namespace backflow
