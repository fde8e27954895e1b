#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <backflow/net.h>
#include <backflow/workspace.h>

namespace backflow {

/// Throws unless every operator, in every subnet, has a known type and the inputs, outputs and arguments it takes.
void validate(const Net& net);

/// Runs a net once with the reference interpreter, which is slow and keeps every blob. For init nets and for checks.
void run(const Net& net, Workspace& workspace);

/// Restarts the sequence that random operators draw from in this workspace. Without a call the seed is 0.
void seed_random(Workspace& workspace, uint64_t seed);

struct CompileOptions {
  std::vector<std::string> fetch;  ///< The blobs to leave in the workspace.
  bool keep_state = true;          ///< Also store the blobs that the net reads and then overwrites, such as weights.
  int threads = 0;                 ///< At most this many; 0 for one on each core.
};

/// A net made ready to run many times. It plans itself for each set of input shapes that it meets; after that a run
/// allocates nothing and looks up no name. Many threads may run one program, each with a workspace of its own.
class Program {
 public:
  /// Stores the fetches and the state, and no other blob. If it throws, the workspace is as it was.
  void run(Workspace& workspace) const;

 private:
  friend Program compile(Net net, const CompileOptions& options);
  class Impl;

  explicit Program(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

Program compile(Net net, const CompileOptions& options);

/// Times each step of the compiled programs that this thread runs, for as long as it lives. Training, prediction and
/// jit() all run such programs. If several live, the newest takes the steps.
class ProgramProfile {
 public:
  /// One kernel of one plan.
  struct Row {
    std::string scope;
    std::string source;  ///< The user's operator.
    std::string kernel;  ///< What it became, with the shapes.
    bool is_backward = false;
    bool holds_steps = false;  ///< A branch or a loop, whose time includes that of the rows inside it.
    int64_t calls = 0;
    double seconds = 0;
  };

  ProgramProfile();
  ProgramProfile(const ProgramProfile&) = delete;
  ProgramProfile& operator=(const ProgramProfile&) = delete;
  ~ProgramProfile();

  std::vector<Row> rows() const;
  /// Tables for people, by scope and by kernel. Empty if nothing has run.
  std::string text() const;
  /// Writes the first steps as JSON, in the trace format that Perfetto opens.
  void save_trace(const std::string& path) const;

 private:
  class Impl;

  std::unique_ptr<Impl> impl_;
};

}  // namespace backflow
