// Says where a GPU program's time goes. The driver loads it into any program:
//
//   CUDA_INJECTION64_PATH=build/libkernel_trace.so build/decoder_bench FOLDER --device cuda
//
// Kernels overlap under dependent launch, so each is charged the time from its predecessor's end to its own.
// At exit it prints the last step of each shape, with kernels told apart by name, grid and predecessor.

#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <regex>
#include <span>
#include <string>
#include <vector>

namespace {

struct Kernel {
  const char* symbol;
  int num_blocks;
  uint64_t start_ns;
  uint64_t end_ns;
};

std::vector<Kernel>& kernels() {
  static auto* const all = new std::vector<Kernel>();  // must outlive the exit handler
  return *all;
}

void lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *bytes = size_t{16} << 20;
  *buffer = static_cast<uint8_t*>(std::malloc(*bytes));
  *most_records = 0;
}

void take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t used_bytes) {
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS;) {
    const auto& kernel = *reinterpret_cast<CUpti_ActivityKernel10*>(record);
    kernels().push_back({kernel.name, kernel.gridX * kernel.gridY * kernel.gridZ, kernel.start, kernel.end});
  }
  std::free(buffer);
}

const std::string& name_of(const Kernel& kernel) {
  static auto* const names = new std::map<const char*, std::string>();
  std::string& name = (*names)[kernel.symbol];
  if (name.empty()) {
    char* full = abi::__cxa_demangle(kernel.symbol, nullptr, nullptr, nullptr);
    const std::regex noise(R"(void |\(anonymous namespace\)::|\(qwick::WeightFormat\)|\w+::|\(\w.*\)$| )");
    name = std::regex_replace(full != nullptr ? full : kernel.symbol, noise, "").substr(0, 44);
    std::free(full);
  }
  return name;
}

void print_step(std::span<const Kernel> step) {
  struct Stage {
    std::string key;
    const Kernel* kernel;
    int count;
    double microseconds;
    double early_microseconds;  // by which it started before its predecessor ended
  };
  std::vector<Stage> stages;
  for (size_t i = 1; i < step.size(); ++i) {
    const std::string key = name_of(step[i]) + std::to_string(step[i].num_blocks) + name_of(step[i - 1]);
    auto stage = std::ranges::find(stages, key, &Stage::key);
    if (stage == stages.end()) stage = stages.insert(stage, {key, &step[i], 0, 0, 0});
    ++stage->count;
    stage->early_microseconds +=
        static_cast<double>(static_cast<int64_t>(step[i - 1].end_ns - step[i].start_ns)) / 1e3;
    stage->microseconds += static_cast<double>(step[i].end_ns - step[i - 1].end_ns) / 1e3;
  }
  std::printf("step of %d rows: %zu kernels, %.1f us\n", step[2].num_blocks, step.size() - 1,
              static_cast<double>(step.back().end_ns - step.front().end_ns) / 1e3);
  for (const Stage& stage : stages) {
    std::printf("  %-44s %6d blocks %3d x %7.1f = %7.0f, %6.1f early\n", name_of(*stage.kernel).c_str(),
                stage.kernel->num_blocks, stage.count, stage.microseconds / stage.count, stage.microseconds,
                stage.early_microseconds / stage.count);
  }
}

void report() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  std::vector<Kernel>& all = kernels();
  std::ranges::sort(all, {}, &Kernel::end_ns);
  // A step's span starts with the kernel before it, and goes on with the resolving and the embedding kernel.
  std::map<int, std::span<const Kernel>> by_rows;
  for (size_t i = 1, begin = 0; i <= all.size(); ++i) {
    if (i < all.size() && name_of(all[i]) != "resolve_kernel" && name_of(all[i]) != "read_kernel") continue;
    if (begin > 0) by_rows[all[begin + 1].num_blocks] = std::span(all).subspan(begin - 1, i - begin + 1);
    begin = i < all.size() && name_of(all[i]) == "resolve_kernel" ? i : 0;
  }
  for (const auto& [rows, step] : by_rows) print_step(step);
}

}  // namespace

extern "C" int InitializeInjection() {
  cuptiActivityRegisterCallbacks(lend_buffer, take_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  std::atexit(report);
  return 1;
}
