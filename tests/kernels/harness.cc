#include "tests/kernels/harness.h"

#include "kernels/targets.h"

#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <new>

#include "runtime/parallel.h"

namespace backflow::test {
namespace {

uint32_t next_random() {
  static const testing::TestInfo* test = nullptr;
  static uint64_t state = 0;
  if (const auto* current = testing::UnitTest::GetInstance()->current_test_info(); current != test) {
    test = current;
    state = 1;
  }
  state = state * 6364136223846793005U + 1442695040888963407U;
  return state >> 32U;
}

template <class T>
testing::AssertionResult all_close(std::span<const T> actual, const std::vector<double>& expected, double tolerance) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  const T* got = actual.data();
  const double* want = expected.data();
  for (size_t i = 0, count = actual.size(); i < count; ++i) {
    if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (std::isfinite(want[i]) && std::abs(got[i] - want[i]) <= tolerance * (1 + std::abs(want[i]))) continue;
    return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not " << want[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace

void on_every_target(const std::function<void()>& check) {
  hwy::SetSupportedTargetsForTest(0);
  for (int64_t left = (hwy::SupportedTargets() & HWY_TARGETS) | HWY_STATIC_TARGET; left != 0; left &= left - 1) {
    const int64_t target = left & -left;
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    for (const int threads : {1, 2}) {
      SCOPED_TRACE(testing::Message() << hwy::TargetName(target) << ", threads: " << threads);
      const ThreadLimit limit(threads);
      check();
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <class T>
Reals<T>::Reals(int64_t count) {
  const size_t page = sysconf(_SC_PAGESIZE), bytes = count * sizeof(T);
  mapped_ = (bytes / page + 2) * page;
  void* mapping = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<char*>(mapping);
  char* guard = mapping_ + mapped_ - page;
  mprotect(guard, page, PROT_NONE);
  std::span<T>::operator=({reinterpret_cast<T*>(guard - bytes), static_cast<size_t>(count)});
  std::fill_n(this->data(), count, NAN);
}

template <class T>
Reals<T>::Reals(std::span<const T> values) : Reals(std::ssize(values)) {
  std::copy_n(values.data(), values.size(), this->data());
}

template <class T>
Reals<T>::~Reals() {
  munmap(mapping_, mapped_);
}

template <class T>
Reals<T> random_floats(int64_t count) {
  Reals<T> values(count);
  uint32_t state = next_random();
  T* data = values.data();
  for (int64_t i = 0; i < count; ++i) {
    state = state * 1664525U + 1013904223U;
    data[i] = static_cast<T>(state >> 8U) * 0x1p-23f - 1;
    if constexpr (std::is_same_v<T, double>) data[i] += 0x1p-23 / (3 + (state & 0xffU));
  }
  return values;
}

template class Reals<float>;
template class Reals<double>;
template Reals<float> random_floats(int64_t);
template Reals<double> random_floats(int64_t);

int64_t random_between(int64_t least, int64_t most) { return least + next_random() % (most - least + 1); }

testing::AssertionResult close_to(std::span<const float> actual, const std::vector<double>& expected,
                                  double tolerance) {
  return all_close(actual, expected, tolerance);
}

testing::AssertionResult close_to(std::span<const double> actual, const std::vector<double>& expected,
                                  double tolerance) {
  return all_close(actual, expected, tolerance);
}

}  // namespace backflow::test
