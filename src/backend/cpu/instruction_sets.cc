#include "backend/cpu/instruction_sets.h"

#include <fmt/format.h>
#include <hwy/targets.h>

#include "base/error.h"
#include "base/host_limits.h"

namespace qwick::cpu {

// kernels/cpu_backend.cc defines one of these each time that it is compiled.
using Open = std::unique_ptr<Backend>(const char* instruction_set, int num_threads);
// clang-format off
namespace N_AVX3_ZEN4 { Open open; }
namespace N_AVX3 { Open open; }
namespace N_AVX2 { Open open; }
namespace N_NEON_WITHOUT_AES { Open open; }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  Open* open;
};

std::vector<InstructionSet> supported_sets() {
#if HWY_ARCH_ARM_A64
  return {{"neon", N_NEON_WITHOUT_AES::open}};
#else
  const int64_t targets = hwy::SupportedTargets();
  std::vector<InstructionSet> sets;
  if ((targets & (HWY_AVX3_ZEN4 | HWY_AVX3_SPR)) != 0) sets.push_back({"avx512_bf16", N_AVX3_ZEN4::open});
  if ((targets & HWY_AVX3) != 0) sets.push_back({"avx512", N_AVX3::open});
  if ((targets & HWY_AVX2) != 0) sets.push_back({"avx2", N_AVX2::open});
  return sets;
#endif
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_sets()) names.emplace_back(set.name);
  return names;
}

std::unique_ptr<Backend> open_backend(const std::string& instruction_set, int num_threads) {
  const std::vector<InstructionSet> sets = supported_sets();
  if (sets.empty()) {
    throw Error(
        "this CPU lacks AVX2, which qwick needs. In a virtual machine, give the guest the host's CPU type");
  }
  for (const InstructionSet& set : sets) {
    if (instruction_set.empty() || instruction_set == set.name) {
      return set.open(set.name, num_threads > 0 ? num_threads : usable_cores());
    }
  }
  throw Error("cannot use the instruction set '{}': this CPU has {}", instruction_set,
              fmt::join(instruction_sets(), ", "));
}

}  // namespace qwick::cpu
