#include "base/host_limits.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace qwick {
namespace {

namespace fs = std::filesystem;

// The number after `key` in a file of "key number" lines, or 0.
size_t read_field(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string word;
    size_t value = 0;
    if (std::istringstream(line) >> word >> value && word == key) return value;
  }
  return 0;
}

// A file's first word as a number; 0 if it is missing, or "max".
int64_t read_number(const fs::path& path) {
  int64_t value = 0;
  std::ifstream(path) >> value;
  return value;
}

// The folders of this process's cgroups and of all their ancestors, whose limits bind too. Version 1 has a
// tree for each list of controllers; version 2 has one tree, and an empty list.
std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group)) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

int64_t count_physical_cores(const fs::path& root) {
  constexpr int kMaxCpus = 8192;
  std::vector<cpu_set_t> mask(kMaxCpus / CPU_SETSIZE);
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  sched_getaffinity(0, mask_bytes, mask.data());
  std::set<std::string> cores;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (!CPU_ISSET_S(cpu, mask_bytes, mask.data())) continue;
    std::string siblings = std::to_string(cpu);
    std::ifstream(root / ("sys/devices/system/cpu/cpu" + siblings) / "topology/thread_siblings_list") >>
        siblings;
    cores.insert(siblings);
  }
  return std::ssize(cores);
}

}  // namespace

int usable_cores(const fs::path& root) {
  int64_t cores = count_physical_cores(root);
  for (const fs::path& folder : cgroup_folders(root)) {
    int64_t quota = read_number(folder / "cpu.cfs_quota_us");
    int64_t period = read_number(folder / "cpu.cfs_period_us");
    std::ifstream(folder / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

HostMemory host_memory(const fs::path& root) {
  HostMemory memory{read_field(root / "proc/meminfo", "MemTotal:") * 1024,
                    read_field(root / "proc/meminfo", "MemAvailable:") * 1024};
  const auto apply_limit = [&](const fs::path& limit_file, const char* usage_name,
                               const std::string& prefix) {
    const auto limit = static_cast<size_t>(read_number(limit_file));
    if (limit == 0) return;
    const fs::path folder = limit_file.parent_path();
    const auto usage = static_cast<size_t>(read_number(folder / usage_name));
    const size_t cached = read_field(folder / "memory.stat", prefix + "active_file") +
                          read_field(folder / "memory.stat", prefix + "inactive_file");
    const size_t held = usage - std::min(cached, usage);
    memory.total_bytes = std::min(memory.total_bytes, limit);
    memory.free_bytes = std::min(memory.free_bytes, limit - std::min(held, limit));
  };
  for (const fs::path& folder : cgroup_folders(root)) {
    apply_limit(folder / "memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
    apply_limit(folder / "memory.max", "memory.current", "");
    apply_limit(folder / "memory.high", "memory.current", "");
  }
  return memory;
}

}  // namespace qwick
