// What Linux's control groups allow this process: a container, a systemd unit or a batch job may have less than the
// machine. A limit holds if it is on the process's own group or on any above it, in either version of cgroups.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace backflow {

/// The quota of processor time, rounded up to whole cores. `root` goes before the paths of /proc and /sys.
std::optional<int64_t> cgroup_cores(const std::string& root = {});

std::optional<int64_t> cgroup_memory_bytes(const std::string& root = {});

}  // namespace backflow
