// The only door to threads.
#pragma once

#include <cstdint>

namespace backflow {

/// Caps the threads that work started by this thread may use, until the guard ends. 0 keeps the present cap.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads);
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit();

 private:
  int previous_;
};

/// How many threads parallel_for() may use here: 1 inside one of its tasks. Without a cap, one for each core that the
/// process may run on and that its quota pays for.
int thread_count();

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);

/// Calls `task(i)` for each i below `count`, in any order and on any thread. For results that repeat bit for bit,
/// let the split of the work depend on its size and on thread_count() alone. One task stays on the calling thread.
template <class Task>
void parallel_for(int64_t count, const Task& task) {
  if (count == 1) return task(0);
  run_tasks(count, [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); }, &task);
}

}  // namespace backflow
