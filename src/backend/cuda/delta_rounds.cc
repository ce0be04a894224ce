// Cuts a step's long sequences into rounds of the chunked scan.

#include <algorithm>

#include "backend/cuda/delta_rule.h"

namespace qwick::cuda {
namespace {

// The scan of a lone sequence with few heads leaves most of the card idle. So it goes in parts of about this
// many chunks, and each part is prepared while the one before is scanned.
constexpr int kPartChunks = 32;

ScanScratch skip_chunks(ScanScratch scratch, const DeltaShape& shape, size_t count) {
  scratch.keys += count * shape.num_key_heads;
  scratch.mixing += count * shape.num_value_heads;
  scratch.values += count * shape.num_value_heads;
  return scratch;
}

}  // namespace

void run_long_sequences(const Gpu& gpu, const DeltaRule& rule, std::span<const int32_t> first_chunks,
                        const ScanScratch& scratch) {
  for (auto first = first_chunks.begin(); first + 1 != first_chunks.end();) {
    const auto end = std::upper_bound(first, first_chunks.end(), *first + scratch.num_chunks) - 1;
    const Range sequences{static_cast<int>(first - first_chunks.begin()), static_cast<int>(end - first)};
    const int num_chunks = *end - *first;
    const bool has_parts =
        gpu.is_hopper && sequences.count == 1 && 8 * rule.shape.num_value_heads <= gpu.num_sms;
    const int num_parts = has_parts ? std::max(num_chunks / kPartChunks, 1) : 1;
    for (int part = 0; part < num_parts; ++part) {
      const int done = num_chunks * part / num_parts;
      const ScanRound round{.sequences = sequences,
                            .chunks = {*first + done, num_chunks * (part + 1) / num_parts - done},
                            .scratch = skip_chunks(scratch, rule.shape, done),
                            .follows_scan = part > 0};
      prepare_chunks(gpu, rule, round);
      gpu.is_hopper ? scan_chunks_on_hopper(gpu, rule, round) : scan_chunks_on_any_card(gpu, rule, round);
    }
    first = end;
  }
}

}  // namespace qwick::cuda
