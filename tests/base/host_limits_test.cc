#include "base/host_limits.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>

namespace qwick {
namespace {

namespace fs = std::filesystem;

// A made-up /proc and /sys, of a machine with 8,192,000 bytes of which half are available.
class HostLimits : public testing::Test {
 protected:
  HostLimits() {
    write("proc/meminfo", "MemTotal:   8000 kB\nMemFree:   10 kB\nMemAvailable:   4000 kB");
    sched_getaffinity(0, sizeof(mask_), &mask_);
  }
  ~HostLimits() override { fs::remove_all(root_); }

  void write(const fs::path& path, const std::string& text) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }

  void expect_memory(size_t total_bytes, size_t free_bytes) const {
    EXPECT_EQ(host_memory(root_).total_bytes, total_bytes);
    EXPECT_EQ(host_memory(root_).free_bytes, free_bytes);
  }

  const fs::path root_ = fs::path(testing::TempDir()) / ("qwick-host-" + std::to_string(getpid()));
  cpu_set_t mask_{};
};

TEST_F(HostLimits, AreTheMachinesWhereCgroupsSetNone) {
  write("proc/self/cgroup", "2:cpu,cpuacct:/\n1:memory:/\n0::/job");
  write("sys/fs/cgroup/job/cpu.max", "max 100000");
  write("sys/fs/cgroup/job/memory.max", "max");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(usable_cores(root_), CPU_COUNT(&mask_));
  expect_memory(8'192'000, 4'096'000);
}

TEST_F(HostLimits, CountHardwareThreadsOfOneCoreOnce) {
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &mask_)) continue;
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list", "0-1023");
  }
  EXPECT_EQ(usable_cores(root_), 1);
}

TEST_F(HostLimits, FollowTheTightestAncestorInVersion2) {
  write("proc/self/cgroup", "0::/pod/job");
  write("sys/fs/cgroup/pod/cpu.max", "50000 100000");
  write("sys/fs/cgroup/pod/memory.max", "1000");
  write("sys/fs/cgroup/pod/memory.current", "900");
  write("sys/fs/cgroup/pod/memory.stat", "anon 300\ninactive_file 400\nactive_file 200");
  write("sys/fs/cgroup/pod/job/cpu.max", "800000 100000");
  write("sys/fs/cgroup/pod/job/memory.max", "5000");
  EXPECT_EQ(usable_cores(root_), 1);
  expect_memory(1000, 700);
}

// A container is told its path on the host, but sees its own group at the top.
TEST_F(HostLimits, FollowAContainersGroupInVersion1) {
  write("proc/self/cgroup", "2:cpu,cpuacct:/docker/abc\n1:memory:/docker/abc");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "900");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500");
  EXPECT_EQ(usable_cores(root_), 1);
  expect_memory(1000, 600);
}

}  // namespace
}  // namespace qwick
