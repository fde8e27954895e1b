// What a Program is inside. The trainer and jit() use it directly.
#pragma once

#include <backflow/program.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "exec/plan_cache.h"

namespace backflow {

class FirstState;

class Executable {
  struct Runner;

 public:
  /// No plan relies on the values of `data`. So the last bits of a result do not depend on which values came before.
  Executable(Net net, const CompileOptions& options, std::span<const std::string> data = {});
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  /// As Program::run().
  void run(Workspace& workspace) const;

  /// Gives back the buffers that it keeps between runs, as a run that comes to nothing does.
  void release_memory() const { const Run abandoned(*this); }

  /// The blobs that it reads.
  const std::vector<std::string>& inputs() const { return source_.inputs; }

  /// One run, and the loan of what a thread needs for it.
  class Run {
   public:
    explicit Run(const Executable& executable);
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    ~Run();

    void on(Workspace& workspace);

    /// For a run without names, of a net that needs no interpreter: set all of these, in the order of inputs().
    std::span<Blob> inputs();
    /// Gives the fetches, in order, for the caller to take.
    std::span<Blob> on_inputs();

   private:
    void on_first_state(Workspace& workspace);
    template <class Start>
    std::span<Blob> execute(std::span<const Blob* const> inputs, const Workspace& workspace, const Start& start);

    const Executable& executable_;
    const bool has_first_;
    std::unique_ptr<Runner> runner_;
    bool has_succeeded_ = false;
  };

 private:
  void bind(Runner& runner, Workspace& workspace) const;
  void run_interpreted(Workspace& workspace) const;
  [[noreturn]] void fail_to_fetch(size_t index, const Workspace& workspace) const;

  const int threads_;
  bool is_interpreted_;
  PlanSource source_;
  std::vector<std::string> mentioned_;
  std::unique_ptr<const FirstState> first_state_;
  mutable std::optional<PlanCache> plans_;

  // A thread that has the program to itself takes no lock.
  mutable std::atomic<bool> is_first_lent_ = false;
  mutable std::unique_ptr<Runner> first_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Runner>> idle_;
};

}  // namespace backflow
