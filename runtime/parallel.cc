// The threads are oneTBB's, but a parallel_for of its own for each kernel would cost microseconds, and far more
// once a worker has gone to sleep. So a worker that is called in stays at a mailbox while work keeps coming, and
// goes back to oneTBB when it stops. The caller never waits for a worker to arrive: it does that share itself.
#include "runtime/parallel.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/bounds.h"
#include "runtime/cgroups.h"

namespace backflow {
namespace {

using Clock = std::chrono::steady_clock;

/// How long a worker waits for more work: longer than the serial stretches of a training step.
constexpr std::chrono::microseconds kLinger{500};
/// After a long share it waits for half as long again, up to this: the caller may be that much behind.
constexpr std::chrono::microseconds kLongestLinger{5000};

thread_local int cap = 0;

int core_count() {
  static const int cores = tbb::info::default_concurrency();
  return cores;
}

// oneTBB counts the cores that the process may run on. Under a quota, threads on all of them would spend it spinning.
int default_thread_count() {
  static const auto threads = static_cast<int>(std::min<int64_t>(core_count(), cgroup_cores().value_or(core_count())));
  return threads;
}

/// Spins for some microseconds. Whether `ready()` came true.
template <class Ready>
bool spin_until(const Ready& ready) {
  for (int turn = 0; turn < 1024; ++turn) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

/// A run of tasks for one thread.
struct Share {
  void (*task)(const void*, int64_t) = nullptr;
  const void* context = nullptr;
  int64_t begin = 0, end = 0;
  const std::atomic<bool>* cancellation = nullptr;

  [[nodiscard]] std::exception_ptr run() const noexcept {
    const ThreadLimit alone(1);
    const CancelWhen as_the_caller(*cancellation);
    try {
      for (int64_t index = begin; index < end; ++index) task(context, index);
    } catch (...) {
      return std::current_exception();
    }
    return nullptr;
  }
};

/// Where one caller hands shares to one worker. It fills a cache line of its own.
class alignas(64) Mailbox {
 public:
  /// Whether a worker must be called in.
  bool post(const Share& share) {
    share_ = share;
    state_.store(State::kPosted, std::memory_order_release);
    return !attended_.load(std::memory_order_relaxed);
  }

  void expect_worker() { attended_.store(true, std::memory_order_relaxed); }

  /// The worker's side. If it leaves just as a share is posted, finish() runs that share.
  void attend() {
    const auto posted = [&] { return state_.load(std::memory_order_relaxed) == State::kPosted; };
    for (Clock::time_point last = Clock::now(), deadline = last + kLinger; last < deadline;) {
      if (spin_until(posted)) {
        const Clock::time_point start = last;
        try_run();
        last = Clock::now();
        deadline = last + std::clamp<Clock::duration>((last - start) / 2, kLinger, kLongestLinger);
      } else {
        std::this_thread::yield();
        last = Clock::now();
      }
    }
    attended_.store(false, std::memory_order_relaxed);
  }

  /// The caller's side: returns when the share has run, with what it threw.
  std::exception_ptr finish() {
    const auto empty = [&] { return state_.load(std::memory_order_acquire) == State::kEmpty; };
    if (state_.load(std::memory_order_relaxed) == State::kPosted) try_run();
    while (!spin_until(empty)) std::this_thread::yield();
    return error_ ? std::exchange(error_, nullptr) : nullptr;
  }

 private:
  enum class State : uint8_t { kEmpty, kPosted, kRunning };

  void try_run() {
    State expected = State::kPosted;
    if (!state_.compare_exchange_strong(expected, State::kRunning, std::memory_order_acquire)) return;
    error_ = share_.run();
    state_.store(State::kEmpty, std::memory_order_release);
  }

  std::atomic<State> state_{State::kEmpty};
  std::atomic<bool> attended_{false};
  Share share_;
  std::exception_ptr error_;
};

/// The workers of one calling thread.
class Team {
 public:
  void run(const Share& all, int threads) {
    const auto share = [&](int64_t part) {
      return Share{all.task, all.context, all.end * part / threads, all.end * (part + 1) / threads, all.cancellation};
    };
    for (int part = 1; part < threads; ++part) {
      if (mailbox(part).post(share(part))) call_in(part);
    }
    std::exception_ptr first_error = share(0).run();
    for (int part = 1; part < threads; ++part) {
      std::exception_ptr error = mailbox(part).finish();
      if (!first_error) first_error = std::move(error);
    }
    if (first_error) std::rethrow_exception(first_error);
  }

 private:
  Mailbox& mailbox(int part) { return (*mailboxes_)[part - 1]; }

  void call_in(int part) noexcept {
    // A limit that the host program has set holds here too.
    if (std::cmp_greater_equal(part, tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism)))
      return;
    mailbox(part).expect_worker();
    const auto attend = [mailboxes = mailboxes_, part] { (*mailboxes)[part - 1].attend(); };
#ifdef __SANITIZE_THREAD__
    std::thread(attend).detach();  // ThreadSanitizer cannot see how an uninstrumented oneTBB hands a task over.
#else
    // oneTBB wakes a worker for every place in an arena, so it has no more places than are wanted.
    if (!arena_ || arena_->max_concurrency() < thread_count()) arena_.emplace(thread_count());
    arena_->enqueue(attend);
#endif
  }

  // Shared, because a worker may outstay the calling thread.
  std::shared_ptr<std::vector<Mailbox>> mailboxes_ = std::make_shared<std::vector<Mailbox>>(core_count() - 1);
  std::optional<tbb::task_arena> arena_;
};

}  // namespace

ThreadLimit::ThreadLimit(int threads) : previous_(cap) {
  if (threads > 0) cap = cap > 0 ? std::min(cap, threads) : threads;
}

ThreadLimit::~ThreadLimit() { cap = previous_; }

int thread_count() { return cap > 0 ? std::min(cap, core_count()) : default_thread_count(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const Share all{task, context, 0, count, &cancellation_flag()};
  const int threads = static_cast<int>(std::min<int64_t>(thread_count(), count));
  if (threads > 1) {
    thread_local Team team;
    team.run(all, threads);
  } else if (const std::exception_ptr error = all.run()) {
    std::rethrow_exception(error);
  }
}

}  // namespace backflow
