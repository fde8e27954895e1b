#include "train/peers.h"

#include <backflow/limits.h>
#include <unistd.h>

#include <algorithm>
#include <exception>

#include "runtime/cgroups.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

// The others add zeros.
void share_bytes(const Peers& peers, bool is_source, const void* from, void* to, size_t size) {
  if (size == 0) return;
  Tensor bytes = Tensor::zeros(DType::kUint8, {static_cast<int64_t>(size)});
  if (is_source) std::copy_n(static_cast<const uint8_t*>(from), size, bytes.mutable_data<uint8_t>());
  peers.sum(bytes);
  std::copy_n(bytes.data<uint8_t>(), size, static_cast<uint8_t*>(to));
}

template <class T>
T share_plain(const Peers& peers, bool is_source, T value) {
  static_assert(std::is_trivially_copyable_v<T>);
  share_bytes(peers, is_source, &value, &value, sizeof(value));
  return value;
}

std::string share_text(const Peers& peers, bool is_source, const std::string& text) {
  std::string shared(share_plain(peers, is_source, text.size()), '\0');
  share_bytes(peers, is_source, text.data(), shared.data(), shared.size());
  return shared;
}

}  // namespace

void together(const Peers& peers, const std::function<void()>& action) {
  if (peers.count == 1) return action();
  enum Answer : uint8_t { kDone, kCancelled, kFailed };
  Tensor answers = Tensor::zeros(DType::kUint8, {peers.count});
  uint8_t& own = answers.mutable_data<uint8_t>()[peers.rank];
  std::exception_ptr error;
  std::string message;
  try {
    action();
  } catch (const Cancelled&) {
    own = kCancelled;
  } catch (const std::exception& caught) {
    own = kFailed;
    error = std::current_exception();
    message = caught.what();
  }
  peers.sum(answers);
  const std::span<const uint8_t> all = answers.values<uint8_t>();
  const auto failed = std::ranges::find(all, kFailed) - all.begin();
  if (failed == peers.count) {
    if (std::ranges::count(all, kCancelled) > 0) throw Cancelled();
    return;
  }
  message = share_text(peers, failed == peers.rank, message);
  if (failed == 0 && peers.rank == 0) std::rethrow_exception(error);
  throw PeerError(fmt::format("on rank {}: {}", failed, message));
}

int fair_share_of_cores(int processes) {
  if (processes < 2) return 0;
  const int64_t cores = ::sysconf(_SC_NPROCESSORS_ONLN);
  return std::max(1, static_cast<int>(std::min(cores, cgroup_cores().value_or(cores))) / processes);
}

std::string from_first(const Peers& peers, const std::string& text) { return share_text(peers, peers.rank == 0, text); }

TensorMap from_first(const Peers& peers, const TensorMap& tensors) {
  const bool is_first = peers.rank == 0;
  const TensorMap::value_type nothing;
  TensorMap shared;
  auto next = tensors.begin();
  for (size_t left = share_plain(peers, is_first, tensors.size()); left > 0; --left) {
    const auto& [name, tensor] = is_first ? *next++ : nothing;
    Tensor& copy = shared[share_text(peers, is_first, name)];
    const DType dtype = share_plain(peers, is_first, tensor.dtype());
    copy = Tensor::uninitialized(dtype, share_plain(peers, is_first, tensor.shape()));
    share_bytes(peers, is_first, tensor.bytes(), copy.mutable_bytes(), copy.byte_size());
  }
  return shared;
}

}  // namespace backflow
