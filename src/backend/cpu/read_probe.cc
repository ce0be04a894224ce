#include "backend/cpu/read_probe.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "base/host_limits.h"

namespace qwick::cpu {
namespace {

constexpr size_t kPieceBytes = size_t{2} << 20;
constexpr size_t kPieceWords = kPieceBytes / sizeof(uint64_t);
constexpr size_t kLineWords = 8;
constexpr size_t kMostPieces = 448;

// One word brings its whole cache line.
void read_streams(const volatile uint64_t* piece, size_t num_streams) {
  const size_t length = kPieceWords / num_streams;
  for (size_t line = 0; line < length; line += kLineWords) {
    for (size_t at = line; at < kPieceWords; at += length) [[maybe_unused]] const uint64_t word = piece[at];
  }
}

}  // namespace

ReadProbe::ReadProbe(ThreadPool& pool)
    : pool_(pool),
      num_pieces_(
          static_cast<int>(std::clamp<size_t>(host_memory().free_bytes / 2 / kPieceBytes, 1, kMostPieces))),
      memory_(num_pieces_ * kPieceWords, Paging::kShared) {
  pool.for_each_in_runs(num_pieces_, [&](int index, int) {
    std::fill_n(memory_.data() + index * kPieceWords, kPieceWords, 1);
  });
  std::map<int, double> totals;
  for (int attempt = 0; attempt < 3; ++attempt) {
    for (const int num_streams : {1, 4, 8}) totals[num_streams] += read(num_streams);
  }
  num_streams_ = std::ranges::max_element(totals, {}, [](const auto& entry) { return entry.second; })->first;
}

double ReadProbe::read(int num_streams) const {
  const auto start = std::chrono::steady_clock::now();
  pool_.for_each_in_runs(
      num_pieces_, [&](int index, int) { read_streams(memory_.data() + index * kPieceWords, num_streams); });
  return static_cast<double>(num_pieces_ * kPieceBytes) /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace qwick::cpu
