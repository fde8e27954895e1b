#include "runtime/parallel.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>

namespace backflow {
namespace {

thread_local int limit = 0;

tbb::task_arena& arena_for(int threads) {
  thread_local tbb::task_arena arena;
  if (!arena.is_active() || arena.max_concurrency() != threads) {
    arena.terminate();
    arena.initialize(threads);
  }
  return arena;
}

}  // namespace

ThreadLimit::ThreadLimit(int threads) : previous_(limit) {
  if (threads > 0) limit = limit > 0 ? std::min(limit, threads) : threads;
}

ThreadLimit::~ThreadLimit() { limit = previous_; }

int thread_count() {
  static const int cores = tbb::info::default_concurrency();
  return limit > 0 ? std::min(limit, cores) : cores;
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const auto run_one = [&](int64_t index) {
    const ThreadLimit alone(1);
    task(context, index);
  };
  const int threads = thread_count();
  if (threads == 1) {
    for (int64_t index = 0; index < count; ++index) run_one(index);
    return;
  }
  arena_for(threads).execute([&] { tbb::parallel_for(int64_t{0}, count, run_one, tbb::static_partitioner()); });
}

}  // namespace backflow
