// The memory of large buffers.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "runtime/buffer_pool.h"
#include "runtime/page_heap.h"
#include "tests/support/errors.h"
#include "tests/support/limits.h"

namespace backflow::test {
namespace {

constexpr int64_t kMegabyte = 1 << 20;

Tensor megabytes(int64_t count, int fill = 0) {
  Tensor tensor = Tensor::uninitialized(DType::kUint8, {count * kMegabyte});
  std::memset(tensor.mutable_bytes(), fill, tensor.byte_size());
  return tensor;
}

TEST(PageHeap, FreeNeighboursServeALargerBlock) {
  PageHeap heap;
  std::vector<PageHeap::Block> blocks(4);
  for (PageHeap::Block& block : blocks) block = heap.take(kMegabyte, INT64_MAX).block;
  for (const int index : {0, 2, 1}) EXPECT_EQ(heap.give_back(blocks[index], true), 0);
  const PageHeap::Taken joined = heap.take(3 * kMegabyte, 0);
  EXPECT_EQ(joined.block.data(), blocks[0].data());
  EXPECT_EQ(joined.charged, 0);
  EXPECT_TRUE(heap.take(kMegabyte, kMegabyte - 1).block.empty());
}

// Blocks of 64 kB and more come and go at random, each marked at both ends. Without `keeps`, the heap also gives memory
// back. Returns where each block lay.
std::vector<std::byte*> churn(PageHeap& heap, int64_t& held, bool keeps, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::vector<std::byte*> places;
  std::vector<std::pair<PageHeap::Block, std::byte>> live;
  int64_t live_bytes = 0;
  for (int turn = 0; turn < 600 || !live.empty(); ++turn) {
    if (turn < 600 && live.size() < random() % 24) {
      const PageHeap::Taken taken = heap.take((1 + random() % 12) << 16, INT64_MAX);
      const auto mark = static_cast<std::byte>(turn % 255 + 1);
      for (const auto& [other, unused] : live)
        EXPECT_TRUE(&other.back() < taken.block.data() || &taken.block.back() < other.data());
      taken.block.front() = taken.block.back() = mark;
      live.emplace_back(taken.block, mark);
      places.push_back(taken.block.data());
      held += taken.charged;
      live_bytes += std::ssize(taken.block);
    } else if (!live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      const auto [block, mark] = live.back();
      live.pop_back();
      EXPECT_TRUE(block.front() == mark && block.back() == mark);
      held -= heap.give_back(block, keeps || turn % 2 == 0);
      live_bytes -= std::ssize(block);
    }
    EXPECT_GE(held, live_bytes);
    if (!keeps && turn % 50 == 0) {
      held -= heap.trim();
      EXPECT_EQ(held, live_bytes);
    }
  }
  return places;
}

TEST(PageHeap, TheSameRequestsGetTheSamePlacesAndNoMoreMemory) {
  PageHeap heap;
  int64_t held = 0;
  const std::vector<std::byte*> first = churn(heap, held, true);
  const int64_t peak = held;
  EXPECT_EQ(churn(heap, held, true), first);
  EXPECT_EQ(held, peak);
}

TEST(PageHeap, CountsWhatItHoldsAndDropsOnlyIdlePages) {
  for (const int64_t cached : {0, 4, 1000}) {
    PageHeap heap(cached * kMegabyte);
    int64_t held = 0;
    churn(heap, held, false);
    EXPECT_EQ(held - heap.close(), 0);
  }
}

TEST(PageHeap, BlocksStayWholeUntilItOutgrowsTheCaches) {
  PageHeap heap(4 * kMegabyte);
  const PageHeap::Block first = heap.take(kMegabyte, INT64_MAX).block, second = heap.take(kMegabyte, INT64_MAX).block;
  heap.give_back(first, true);
  heap.give_back(second, true);
  EXPECT_EQ(heap.take(kMegabyte, 0).block.data(), second.data());
  heap.give_back(second, true);
  const PageHeap::Taken large = heap.take(3 * kMegabyte, INT64_MAX);
  EXPECT_EQ(large.block.data(), first.data());
  EXPECT_EQ(large.charged, kMegabyte);
}

TEST(PageHeap, GoesOnInAnotherRegion) {
  PageHeap heap;
  std::vector<PageHeap::Block> blocks;
  int64_t held = 0;
  for (int i = 0; i < 20; ++i) {
    const PageHeap::Taken taken = heap.take(size_t{256} << 20, INT64_MAX);  // They are never touched.
    if (taken.block.empty()) GTEST_SKIP() << "the system promises too little memory";
    blocks.push_back(taken.block);
    held += taken.charged;
  }
  blocks.back().back() = std::byte{1};
  for (const PageHeap::Block block : blocks) held -= heap.give_back(block, true);
  EXPECT_EQ(heap.take(size_t{2} << 30, 0).block.size(), size_t{2} << 30);
  EXPECT_EQ(held - heap.close(), int64_t{2} << 30);
}

TEST(LargeBuffers, NeedThePeakOfTheirSum) {
  if (!large_buffers_share_pages()) GTEST_SKIP() << "under the sanitizer each has memory of its own";
  const int64_t before = bytes_held();
  BufferPool pool;
  const BufferPool::Use use(pool);
  for (const int64_t size : {8, 16, 24, 48}) {
    std::vector<Tensor> tensors;
    for (int64_t total = 0; total < 48; total += size) tensors.push_back(megabytes(size));
  }
  EXPECT_LT(bytes_held() - before, 49 * kMegabyte);
}

TEST(LargeBuffers, OutliveTheirPoolAndGoOnAnyThread) {
  const int64_t before = bytes_held();
  Tensor survivor;
  {
    BufferPool pool;
    const BufferPool::Use use(pool);
    Tensor traveller = megabytes(2);
    survivor = megabytes(1, 7);
    std::thread other([gone = std::move(traveller)]() mutable { gone = Tensor(); });
    megabytes(3);
    other.join();
  }
  EXPECT_LT(bytes_held() - before, 2 * kMegabyte);
  EXPECT_EQ(std::ranges::count(survivor.values<uint8_t>(), 7), kMegabyte);
  survivor = Tensor();
  EXPECT_LE(bytes_held(), before);
}

TEST(LargeBuffers, IdleOnesMakeRoomUnderTheLimit) {
  BufferPool pool;
  const BufferPool::Use use(pool);
  const WithLimit memory(Limit::kMemoryBytes, bytes_held() + 7 * kMegabyte);
  Tensor first = megabytes(3);
  const Tensor second = megabytes(1);
  first = Tensor();
  EXPECT_EQ(megabytes(5).size(), 5 * kMegabyte);
  EXPECT_TRUE(fails_with([] { megabytes(7); }, {"out of memory", "--limit"}));
}

}  // namespace
}  // namespace backflow::test
