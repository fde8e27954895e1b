// Limits are read from mock trees, laid out as Linux lays them out.
#include "runtime/cgroups.h"

#include <gtest/gtest.h>

#include <filesystem>

#include "tests/support/scratch.h"

namespace backflow {
namespace {

class Cgroups : public testing::Test {
 protected:
  void put(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(scratch_.path(path)).parent_path());
    scratch_.write(path, text + "\n");
  }
  std::optional<int64_t> cores() const { return cgroup_cores(scratch_.path(".")); }
  std::optional<int64_t> memory() const { return cgroup_memory_bytes(scratch_.path(".")); }

 private:
  test::Scratch scratch_;
};

constexpr const char* kUnifiedMount =
    "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
    "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";

TEST_F(Cgroups, TheLeastLimitOfTheOwnGroupAndItsAncestorsHolds) {
  EXPECT_EQ(cores(), std::nullopt);
  put("proc/self/mountinfo", kUnifiedMount);
  put("proc/self/cgroup", "0::/jobs/job:7/step");
  put("sys/fs/cgroup/jobs/job:7/step/cpu.max", "max 100000");
  put("sys/fs/cgroup/jobs/job:7/step/memory.max", "max");
  put("sys/fs/cgroup/jobs/other/cpu.max", "100000 100000");
  put("sys/fs/cgroup/jobs/other/memory.max", "4096");
  EXPECT_EQ(cores(), std::nullopt);
  EXPECT_EQ(memory(), std::nullopt);

  put("sys/fs/cgroup/jobs/cpu.max", "125000 50000");
  put("sys/fs/cgroup/jobs/job:7/cpu.max", "800000 100000");
  put("sys/fs/cgroup/jobs/memory.max", "17179869184");
  put("sys/fs/cgroup/jobs/job:7/memory.max", "8589934592");
  EXPECT_EQ(cores(), 3);
  EXPECT_EQ(memory(), int64_t{8} << 30);

  put("sys/fs/cgroup/jobs/job:7/step/cpu.max", "10000 100000");
  put("sys/fs/cgroup/jobs/job:7/step/memory.max", "1048576");
  EXPECT_EQ(cores(), 1);
  EXPECT_EQ(memory(), 1 << 20);
}

TEST_F(Cgroups, AContainerWithItsOwnNamespaceIsAtTheTop) {
  put("proc/self/mountinfo", kUnifiedMount);
  put("proc/self/cgroup", "0::/");
  put("sys/fs/cgroup/cpu.max", "200000 100000");
  put("sys/fs/cgroup/memory.max", "1073741824");
  EXPECT_EQ(cores(), 2);
  EXPECT_EQ(memory(), 1 << 30);
}

TEST_F(Cgroups, VersionOneHasAHierarchyForEachController) {
  put("proc/self/mountinfo",
      "31 30 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
      "32 30 0:28 /docker/abc /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
      "33 30 0:29 / /mnt/my\\040groups rw - cgroup cgroup rw,memory\n"
      "34 30 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw");
  put("proc/self/cgroup", "5:cpuset:/pinned\n4:memory:/slurm/job\n3:cpu,cpuacct:/docker/abc/worker\n0::/");
  const std::string cpu = "sys/fs/cgroup/cpu,cpuacct/";
  for (const std::string& folder : {cpu, cpu + "worker/"}) {
    put(folder + "cpu.cfs_quota_us", "-1");
    put(folder + "cpu.cfs_period_us", "100000");
  }
  EXPECT_EQ(cores(), std::nullopt);
  put(cpu + "cpu.cfs_quota_us", "400000");
  EXPECT_EQ(cores(), 4);
  put(cpu + "worker/cpu.cfs_quota_us", "150000");
  EXPECT_EQ(cores(), 2);

  put("mnt/my groups/memory.limit_in_bytes", "9223372036854771712");
  put("mnt/my groups/slurm/job/memory.limit_in_bytes", "2097152");
  EXPECT_EQ(memory(), 2 << 20);
}

}  // namespace
}  // namespace backflow
