#include "backend/cpu/kernels/rates.h"

#include <chrono>
#include <limits>

#include "backend/cpu/kernels/tile.h"
#include "backend/cpu/read_probe.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

constexpr int kAttempts = 5;

// Makes the compiler compute `vector`.
HWY_INLINE void consume(Floats vector) { [[maybe_unused]] const volatile float sum = sum_of(vector); }

template <typename Task>
double best_seconds(ThreadPool& pool, int count, const Task& task) {
  double best = std::numeric_limits<double>::infinity();
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each_in_runs(count, task);
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double measure_reading(ThreadPool& pool) {
  const ReadProbe probe(pool);
  double rate = 0;
  for (int attempt = 0; attempt < kAttempts; ++attempt) rate = std::max(rate, probe.bytes_per_second());
  return rate;
}

constexpr int kChains = HWY_REGISTERS == 32 ? 24 : 12;
constexpr int kRounds = 100'000;

void multiply_in_registers(float seed) {
  const Floats factor = splat(seed);
  Floats sums[kChains];
  HWY_UNROLL(24)
  for (int i = 0; i < kChains; ++i) sums[i] = splat(seed + static_cast<float>(i));
  for (int round = 0; round < kRounds; ++round) {
    HWY_UNROLL(24)
    for (Floats& sum : sums) sum = multiply_add<Bf16Format::kDepth>(factor, factor, sum);
  }
  HWY_UNROLL(24)
  for (const Floats& sum : sums) consume(sum);
}

double measure_multiplying(ThreadPool& pool) {
  const int count = 64 * pool.num_threads();
  const double operations = 2.0 * count * kRounds * kChains * kLanes * Bf16Format::kDepth;
  return operations / best_seconds(pool, count, [](int index, int) {
           multiply_in_registers(static_cast<float>(index + 1));
         });
}

double measure_multiplying_bytes(bool has_byte_dot, ThreadPool& pool) {
  const int count = 64 * pool.num_threads();
  return count * multiply_bytes_in_registers(has_byte_dot) /
         best_seconds(pool, count, [&](int, int) { multiply_bytes_in_registers(has_byte_dot); });
}

}  // namespace

DeviceRates measure_host_rates(Extensions extensions, ThreadPool& pool) {
  const double operations = measure_multiplying(pool);
  return {measure_reading(pool), operations, operations,
          measure_multiplying_bytes(extensions.has_byte_dot, pool)};
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
