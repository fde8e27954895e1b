// Bounds on what a model or a file may cost, and a way to stop a run.
#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>

namespace backflow {

/// Going beyond one is an Error that names it. They hold for the whole process.
enum class Limit : uint8_t {
  kNesting,            ///< How deep subnets nest: 256. Each level takes some kilobytes of the caller's stack.
  kFunctionNodes,      ///< How many nodes an ONNX model's functions expand to: a million.
  kDecompressedBytes,  ///< What one compressed file holds: 16 GiB.
  kMemoryBytes,        ///< All tensors and tapes together: 80% of the memory of the machine, or of the container.
  kLoopTrips,          ///< How often a loop goes round, each time that it is entered: ten million.
};

int64_t limit(Limit which);
void set_limit(Limit which, int64_t value);

class Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("the run was cancelled") {}
};

/// Until the guard ends, this thread's runs, loads and compilations throw Cancelled soon after `flag` is true.
/// Another thread or a signal handler may set it. A compiled program then leaves its workspace as it was.
class CancelWhen {
 public:
  explicit CancelWhen(const std::atomic<bool>& flag);
  CancelWhen(const CancelWhen&) = delete;
  CancelWhen& operator=(const CancelWhen&) = delete;
  ~CancelWhen();

 private:
  const std::atomic<bool>* previous_;
};

}  // namespace backflow
