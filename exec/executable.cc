#include "exec/executable.h"

#include <algorithm>

#include "controlflow/constructs.h"
#include "controlflow/dataflow.h"
#include "controlflow/declared_types.h"
#include "controlflow/faults.h"
#include "controlflow/inline_do.h"
#include "controlflow/interpreter.h"
#include "exec/first_state.h"
#include "exec/machine.h"
#include "graph/args.h"
#include "passes/passes.h"
#include "runtime/access.h"
#include "runtime/binding.h"
#include "runtime/buffer_pool.h"
#include "runtime/fail.h"
#include "runtime/parallel.h"

namespace backflow {

// What one thread needs to run the program.
struct Executable::Runner {
  Machine& machine_for(std::span<const Blob* const> blobs, PlanCache& plans) {
    if (!machines.empty() && machines.front()->plan().fits(blobs)) return *machines.front();
    if (!bring_to_front(machines, [&](const auto& machine) { return machine->plan().fits(blobs); })) {
      const BufferPool::Use no_pool(nullptr);  // A plan outlives the run.
      if (!machines.empty() && machines.size() >= plans_kept(machines.back()->plan())) {
        machines.pop_back();
        pool.clear();  // Buffers of sizes that only forgotten plans used would stay for ever.
      }
      machines.insert(machines.begin(), std::make_unique<Machine>(plans.plan_for(blobs)));
    }
    return *machines.front();
  }

  BufferPool pool;
  std::vector<std::unique_ptr<Machine>> machines;  // the last used first

  // The entries of the workspace that it ran on last.
  WorkspaceBinding::Stamp stamp;
  std::vector<const Blob*> inputs;
  std::vector<Blob*> stores;

  // What stands for a workspace in a run without names.
  struct {
    std::vector<Blob> blobs;
    std::vector<const Blob*> inputs;
    Blob unset;
    std::vector<Blob*> stores;
    Workspace workspace{nullptr};
    // From before the inputs are set. Those made for this run end up in the pool, so they must come from it.
    std::optional<BufferPool::Use> pool;
  } nameless;
};

Executable::Executable(Net net, const CompileOptions& options, std::span<const std::string> data)
    : threads_(options.threads) {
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
  for (int i = 0; i < lifted.mentioned_count; ++i) mentioned_.emplace_back(lifted.names[i]);
  first_state_ = std::make_unique<FirstState>(lifted.graph, source_.stores);
  plans_.emplace(source_, data);
}

Executable::~Executable() = default;

void Executable::run(Workspace& workspace) const {
  is_interpreted_ ? run_interpreted(workspace) : Run(*this).on(workspace);
}

void Executable::bind(Runner& runner, Workspace& workspace) const {
  runner.inputs.clear();
  runner.stores.clear();
  for (size_t i = 0; i < source_.inputs.size(); ++i) {
    const Blob* blob = workspace.find(source_.inputs[i]);
    runner.inputs.push_back(blob != nullptr ? blob : &plans_->initial(i));
  }
  for (const std::string& name : source_.stores) runner.stores.push_back(&WorkspaceBinding::entry(workspace, name));
  runner.stamp = WorkspaceBinding::stamp(workspace);
}

void Executable::run_interpreted(Workspace& workspace) const {
  const ThreadLimit limit(threads_);
  check_declared_types(source_.net, workspace);
  Workspace scratch(&workspace);
  interpret(source_.net, scratch);
  for (size_t i = 0; i < source_.fetch_count; ++i) {
    if (!scratch.has(source_.stores[i])) in_file(source_.net, [&] { fail_to_fetch(i, scratch); });
  }
  for (const std::string& name : source_.stores) {
    if (const Blob* blob = scratch.find(name)) workspace.set(name, *blob);
  }
}

void Executable::fail_to_fetch(size_t index, const Workspace& workspace) const {
  const std::string& name = source_.stores[index];
  if (std::find(mentioned_.begin(), mentioned_.end(), name) != mentioned_.end()) fail_unset(name);
  std::vector<std::string> known = workspace.names();
  known.insert(known.end(), mentioned_.begin(), mentioned_.end());
  fail("there is no blob {} to fetch.{}", quote(name), did_you_mean(name, known));
}

Executable::Run::Run(const Executable& executable)
    : executable_(executable), has_first_(!executable.is_first_lent_.exchange(true, std::memory_order_acquire)) {
  if (has_first_) {
    runner_ = std::move(executable.first_);
  } else if (const std::lock_guard lock(executable.mutex_); !executable.idle_.empty()) {
    runner_ = std::move(executable.idle_.back());
    executable.idle_.pop_back();
  }
  if (runner_ == nullptr) runner_ = std::make_unique<Runner>();
}

Executable::Run::~Run() {
  if (!has_succeeded_) runner_.reset();  // Its pool may be what memory ran out for.
  if (has_first_) {
    executable_.first_ = std::move(runner_);
    executable_.is_first_lent_.store(false, std::memory_order_release);
  } else if (runner_ != nullptr) {
    const std::lock_guard lock(executable_.mutex_);
    executable_.idle_.push_back(std::move(runner_));
  }
}

template <class Start>
std::span<Blob> Executable::Run::execute(std::span<const Blob* const> inputs, const Workspace& workspace,
                                         const Start& start) {
  std::optional<ThreadLimit> limit;
  if (executable_.threads_ > 0) limit.emplace(executable_.threads_);
  return in_file(executable_.source_.net, [&] {
    const std::span<Blob> results = start(runner_->machine_for(inputs, *executable_.plans_));
    for (size_t i = 0; i < executable_.source_.fetch_count; ++i) {
      if (!results[i].is_set()) executable_.fail_to_fetch(i, workspace);
    }
    has_succeeded_ = true;
    return results;
  });
}

void Executable::Run::on(Workspace& workspace) {
  Runner& runner = *runner_;
  if (runner.stamp != WorkspaceBinding::stamp(workspace)) {
    executable_.bind(runner, workspace);
    if (executable_.first_state_->is_due(runner.inputs)) return on_first_state(workspace);
  }
  const BufferPool::Use pool(runner.pool);
  const std::span<Blob> results = execute(
      runner.inputs, workspace, [&](Machine& machine) { return machine.run(runner.inputs, runner.stores, workspace); });
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].is_set()) WorkspaceBinding::store(workspace, *runner.stores[i], std::move(results[i]));
  }
}

void Executable::Run::on_first_state(Workspace& workspace) {
  try {
    in_file(executable_.source_.net,
            [&] { executable_.first_state_->set(workspace, runner_->inputs, runner_->stores); });
    on(workspace);
  } catch (...) {
    executable_.first_state_->unset(workspace, runner_->stores);
    throw;
  }
}

std::span<Blob> Executable::Run::inputs() {
  auto& nameless = runner_->nameless;
  if (nameless.stores.empty() && nameless.blobs.empty()) {
    nameless.blobs.resize(executable_.source_.inputs.size());
    for (const Blob& blob : nameless.blobs) nameless.inputs.push_back(&blob);
    nameless.stores.resize(executable_.source_.stores.size(), &nameless.unset);
  }
  nameless.pool.emplace(runner_->pool);
  return nameless.blobs;
}

std::span<Blob> Executable::Run::on_inputs() {
  auto& nameless = runner_->nameless;
  const std::span<Blob> results = execute(nameless.inputs, nameless.workspace, [&](Machine& machine) {
    machine.take(nameless.blobs);
    for (Blob& unread : nameless.blobs) detail::Access::take(unread);
    return machine.run({}, nameless.stores, nameless.workspace);
  });
  nameless.pool.reset();
  return results;
}

}  // namespace backflow
