#include "runtime/page_heap.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

namespace backflow {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// Results that a caller drops are soon needed again, and fresh pages cost more than most kernels.
constexpr int64_t kMostSpareBytes = int64_t{64} << 20;

size_t rounded_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

std::byte* end_of(PageHeap::Block block) { return block.data() + block.size(); }

std::byte* next_huge_page(std::byte* address) { return address + -reinterpret_cast<uintptr_t>(address) % kHugePage; }

// Holes cannot join across regions, so these are large, unless addresses are rationed.
size_t usual_region_size() {
  rlimit addresses{};
  const bool is_rationed = getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY;
  return is_rationed ? size_t{32} << 20 : size_t{4} << 30;
}

void drop_pages(PageHeap::Block block) {
  if (!block.empty()) madvise(block.data(), block.size(), MADV_DONTNEED);
}

}  // namespace

PageHeap::~PageHeap() {
  for (const Block region : regions_) munmap(region.data(), region.size());
}

PageHeap::Taken PageHeap::take(size_t bytes, int64_t room) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t size = rounded_up(bytes, page);
  const std::lock_guard lock(mutex_);
  // Each hole ends at a block or with a region. With room for all, giving back cannot fail.
  if (const size_t most = blocks_ + whole_.size() + regions_.size() + 2; holes_.capacity() < most) {
    whole_.reserve(2 * most);
    holes_.reserve(2 * most);
  }

  const auto wanted = static_cast<int64_t>(size);
  if (const auto same = std::ranges::find(whole_.rbegin(), whole_.rend(), size, &Block::size); same != whole_.rend()) {
    const Taken taken{.block = *same};
    whole_.erase(same.base() - 1);
    ++blocks_;
    idle_ -= wanted;
    return taken;
  }
  if (size_ + wanted > cached_bytes_) join_whole_blocks();

  auto best = holes_.end();
  for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
    if (hole->size() >= size && (best == holes_.end() || hole->size() < best->size())) best = hole;
  }
  const bool fits_region = !regions_.empty() && wanted <= end_of(regions_.back()) - top_;
  const int64_t reused = best != holes_.end() ? wanted : fits_region ? std::min<int64_t>(wanted, reached_ - top_) : 0;
  Taken taken{.charged = wanted - reused + std::min(reused, unheld_), .is_fresh = reused < wanted};
  if (taken.charged > std::max<int64_t>(room, 0)) return taken;

  if (best != holes_.end()) {
    taken.block = best->first(size);
    *best = best->subspan(size);
    if (best->empty()) holes_.erase(best);
  } else {
    if (!(fits_region || start_region(size)) || !make_room_on_top(size)) return taken;
    taken.block = {top_, size};
    top_ += size;
    reached_ = std::max(reached_, top_);
  }
  ++blocks_;
  size_ += wanted - reused;
  idle_ -= reused;
  unheld_ -= std::min(reused, unheld_);
  spare_ -= std::min(reused, spare_);
  return taken;
}

bool PageHeap::make_room_on_top(size_t size) {
  if (top_ + size <= writable_) return true;
  const Block added(writable_, next_huge_page(top_ + size));
  if (mprotect(added.data(), added.size(), PROT_READ | PROT_WRITE) != 0) return false;
#ifdef MADV_HUGEPAGE
  // Products and lookups would miss the TLB on every row of a large matrix. A heap of only smaller blocks, as those of
  // tapes are, gains little, and fresh huge pages can be slow to come by.
  wants_huge_pages_ |= size > kHugePage / 2 + kHugePage / 16;
  if (wants_huge_pages_) madvise(added.data(), added.size(), MADV_HUGEPAGE);
#endif
  writable_ = end_of(added);
  return true;
}

bool PageHeap::start_region(size_t size) {
  regions_.reserve(regions_.size() + 1);
  const size_t least = rounded_up(size, kHugePage) + kHugePage;
  for (const size_t length : {std::max(least, usual_region_size()), least}) {
    void* const start = mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) continue;
    end_region();
    const Block rest(top_, reached_);
    Block& region = regions_.emplace_back(static_cast<std::byte*>(start), length);
    top_ = reached_ = writable_ = next_huge_page(region.data());
    // So that the top stays below the last whole huge page.
    const Block whole = region;
    region = {whole.data(), top_ + (end_of(whole) - top_) / kHugePage * kHugePage};
    if (region.size() < whole.size()) munmap(end_of(region), whole.size() - region.size());
    if (!rest.empty()) add_hole(rest);
    return true;
  }
  return false;
}

// Gives up the addresses that were never reached.
void PageHeap::end_region() noexcept {
  if (regions_.empty()) return;
  Block& region = regions_.back();
  if (reached_ < end_of(region)) munmap(reached_, end_of(region) - reached_);
  region = {region.data(), reached_};
}

void PageHeap::add_hole(Block block) noexcept {
  auto next = std::ranges::lower_bound(holes_, block.data(), {}, &Block::data);
  if (next != holes_.end() && next->data() == end_of(block)) {
    block = {block.data(), block.size() + next->size()};
    next = holes_.erase(next);
  }
  if (next != holes_.begin() && end_of(next[-1]) == block.data()) {
    block = {next[-1].data(), next[-1].size() + block.size()};
    next = holes_.erase(next - 1);
  }
  if (end_of(block) == top_) {
    top_ = block.data();
  } else {
    holes_.insert(next, block);
  }
}

int64_t PageHeap::give_back(Block block, bool keeps) noexcept {
  const int64_t size = std::ssize(block);
  const std::lock_guard lock(mutex_);
  keeps &= !is_closed_;
  if (!keeps) {
    const bool could_stay = !is_closed_ && size <= kMostSpareBytes;
    // Newer memory is the likelier to be wanted. What a pool holds must stay, though.
    if (could_stay && spare_ + size > kMostSpareBytes && idle_ == unheld_) drop_idle_pages();
    if (could_stay && spare_ + size <= kMostSpareBytes) {
      spare_ += size;
    } else {
      drop_pages(block);
    }
    unheld_ += size;
  }
  --blocks_;
  idle_ += size;
  keeps&& size_ <= cached_bytes_ ? whole_.push_back(block) : add_hole(block);
  return keeps ? 0 : size;
}

void PageHeap::join_whole_blocks() noexcept {
  for (const Block block : whole_) add_hole(block);
  whole_.clear();
}

int64_t PageHeap::drop_idle_pages() noexcept {
  const int64_t held = idle_ - unheld_;
  if (held == 0 && spare_ == 0) return 0;
  join_whole_blocks();
  for (const Block hole : holes_) drop_pages(hole);
  drop_pages({top_, reached_});
  unheld_ = idle_;
  spare_ = 0;
  return held;
}

int64_t PageHeap::trim() noexcept {
  const std::lock_guard lock(mutex_);
  return drop_idle_pages();
}

int64_t PageHeap::close() noexcept {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  end_region();
  return drop_idle_pages();
}

}  // namespace backflow
