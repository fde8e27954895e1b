#include <backflow/program.h>

#include <algorithm>
#include <mutex>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/declared_types.h"
#include "controlflow/faults.h"
#include "controlflow/inline_do.h"
#include "controlflow/interpreter.h"
#include "exec/machine.h"
#include "graph/args.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "runtime/binding.h"
#include "runtime/buffer_pool.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"

namespace backflow {
namespace {

// Sequences come in hundreds of lengths, and planning costs more than a step. Only a large net's plans are worth
// forgetting sooner.
size_t plans_kept(const Plan& plan) {
  constexpr size_t kValuesKept = 250'000;
  return std::clamp<size_t>(kValuesKept / (plan.graph().value_count() + 1), 16, 512);
}
size_t plans_kept(const std::shared_ptr<const Plan>& plan) { return plans_kept(*plan); }
size_t plans_kept(const std::unique_ptr<Machine>& machine) { return plans_kept(machine->plan()); }

template <class T>
bool is_full(const std::vector<T>& items) {
  return !items.empty() && items.size() >= plans_kept(items.back());
}

// Finds an item, or else makes one, and moves it to the front. The least recently used goes when there are too many.
template <class T, class Test, class Make>
T& most_recent(std::vector<T>& items, const Test& test, const Make& make) {
  auto found = std::find_if(items.begin(), items.end(), test);
  if (found == items.end()) {
    T item = make();
    if (is_full(items)) items.pop_back();
    found = items.insert(items.end(), std::move(item));
  }
  std::rotate(items.begin(), found, found + 1);
  return items.front();
}

// What one thread needs to run the program.
struct Runner {
  BufferPool pool;
  std::vector<std::unique_ptr<Machine>> machines;
  WorkspaceBinding::Stamp stamp;
  std::vector<const Blob*> inputs;
  std::vector<Blob*> stores;
};

}  // namespace

class Program::Impl {
 public:
  Impl(Net net, const CompileOptions& options) : threads_(options.threads) {
    check_nesting(net);
    for_each_operator(net, own_arguments);  // Each plan folds constants anew.
    is_interpreted_ = any_operator(net, is_gradient_do);
    is_interpreted_ ? validate(net) : inline_do(net);
    NameTable stores;
    for (const std::string& name : options.fetch) stores.intern(name);
    source_.fetch_count = stores.size();
    if (options.keep_state) {
      for (const std::string& name : state_blobs(net)) stores.intern(name);
    }
    for (int i = 0; i < stores.size(); ++i) source_.stores.emplace_back(stores[i]);
    source_.net = std::move(net);
    if (is_interpreted_) return;

    Lifted lifted(source_.net, {}, source_.stores);
    remove_dead_code(lifted.graph);
    const std::vector<int> uses = count_uses(lifted.graph);
    for (const Value input : lifted.graph.top().arguments) {
      if (uses[input->id] > 0) source_.inputs.emplace_back(input->name);
    }
    for (const std::string& name : source_.inputs) {
      const auto initializer = source_.net.initializers.find(name);
      defaults_.push_back(initializer == source_.net.initializers.end() ? Blob() : initializer->second);
    }
    for (int i = 0; i < lifted.mentioned_count; ++i) mentioned_.emplace_back(lifted.names[i]);
  }

  void run(Workspace& workspace) {
    const ThreadLimit limit(threads_);
    if (is_interpreted_) return run_interpreted(workspace);
    std::unique_ptr<Runner> runner = borrow_runner();
    in_file(source_.net, [&] { run_planned(*runner, workspace); });
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(runner));
  }

 private:
  std::unique_ptr<Runner> borrow_runner() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<Runner>();
    std::unique_ptr<Runner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }

  void bind(Runner& runner, Workspace& workspace) const {
    runner.inputs.clear();
    runner.stores.clear();
    for (size_t i = 0; i < defaults_.size(); ++i) {
      const Blob* blob = workspace.find(source_.inputs[i]);
      runner.inputs.push_back(blob != nullptr ? blob : &defaults_[i]);
    }
    for (const std::string& name : source_.stores) runner.stores.push_back(&WorkspaceBinding::entry(workspace, name));
    runner.stamp = WorkspaceBinding::stamp(workspace);
  }

  std::shared_ptr<const Plan> plan_for(std::span<const Blob* const> inputs) {
    const std::lock_guard lock(plans_mutex_);
    const auto make = [&] {
      for (size_t i = 0; i < inputs.size(); ++i) check_declared_type(source_.net, source_.inputs[i], *inputs[i]);
      std::vector<Type> types;
      for (const Blob* input : inputs) types.push_back(Type::of(*input));
      return std::make_shared<const Plan>(source_, std::move(types));
    };
    return most_recent(plans_, [&](const auto& plan) { return plan->fits(inputs); }, make);
  }

  void run_planned(Runner& runner, Workspace& workspace) {
    if (runner.stamp != WorkspaceBinding::stamp(workspace)) bind(runner, workspace);
    const auto make = [&] {
      // Buffers of sizes that only forgotten plans used would stay for ever.
      if (is_full(runner.machines)) runner.pool.clear();
      return std::make_unique<Machine>(plan_for(runner.inputs));
    };
    Machine& machine =
        *most_recent(runner.machines, [&](const auto& known) { return known->plan().fits(runner.inputs); }, make);

    const BufferPool::Use pool(runner.pool);
    const std::span<Blob> results = machine.run(runner.inputs, runner.stores, workspace);
    for (size_t i = 0; i < source_.fetch_count; ++i) require_fetch(i, results[i].is_set(), workspace);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].is_set()) WorkspaceBinding::store(workspace, *runner.stores[i], std::move(results[i]));
    }
  }

  void run_interpreted(Workspace& workspace) const {
    check_declared_types(source_.net, workspace);
    Workspace scratch(&workspace);
    interpret(source_.net, scratch);
    for (size_t i = 0; i < source_.fetch_count; ++i) {
      in_file(source_.net, [&] { require_fetch(i, scratch.has(source_.stores[i]), scratch); });
    }
    for (const std::string& name : source_.stores) {
      if (const Blob* blob = scratch.find(name)) workspace.set(name, *blob);
    }
  }

  void require_fetch(size_t index, bool is_set, const Workspace& workspace) const {
    if (is_set) return;
    const std::string& name = source_.stores[index];
    if (std::find(mentioned_.begin(), mentioned_.end(), name) != mentioned_.end()) fail_unset(name);
    std::vector<std::string> known = workspace.names();
    known.insert(known.end(), mentioned_.begin(), mentioned_.end());
    fail("there is no blob {} to fetch.{}", quote(name), did_you_mean(name, known));
  }

  const int threads_;
  bool is_interpreted_;
  PlanSource source_;
  std::vector<Blob> defaults_;  // by input: its initializer, or unset
  std::vector<std::string> mentioned_;

  std::mutex plans_mutex_;
  std::vector<std::shared_ptr<const Plan>> plans_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Runner>> idle_;
};

void Program::run(Workspace& workspace) const { impl_->run(workspace); }

Program compile(Net net, const CompileOptions& options) {
  return Program(std::make_shared<Program::Impl>(std::move(net), options));
}

}  // namespace backflow
