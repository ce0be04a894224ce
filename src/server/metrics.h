#pragma once

// What GET /metrics reports. A measure that vLLM has too goes by its name, and has its buckets.

#include <map>
#include <mutex>
#include <string>

#include "engine/engine.h"
#include "server/api_error.h"
#include "server/prometheus.h"

namespace qwick {

// One choice's way so far. Its times are steady_seconds.
struct ChoiceRecord {
  double arrival = 0;
  int num_prompt_tokens = 0;
  int num_media = 0;
  int num_tokens = 0;
  double first_output = 0;  // 0 until there is one
  double last_output = 0;
  bool was_draft = false;  // its last token, so the next comes of the same step
  Savings savings;
};

// vLLM's words for how a choice ends.
enum class FinishReason { kStop, kLength, kAbort, kError };

// Any thread may use it.
class Metrics {
 public:
  // Brings `choice` up to date with an output that the engine gave at `time`.
  void add_output(const Output& output, double time, ChoiceRecord& choice);
  void end_choice(const ChoiceRecord& choice, FinishReason reason);
  void end_request(int most_tokens, int64_t parser_recoveries);
  void count_hang_up();
  void count_refusal(const ApiError& error);

  void write(const Engine& engine, PrometheusWriter& writer) const;

 private:
  static Histogram of_phases();
  static Histogram of_token_gaps();
  static Histogram of_counts();

  mutable std::mutex mutex_;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  int64_t media_ = 0;
  int64_t encoded_media_ = 0;
  int64_t hang_ups_ = 0;
  int64_t parser_recoveries_ = 0;
  std::array<int64_t, 4> endings_{};  // by FinishReason
  int64_t too_many_requests_ = 0;
  int64_t too_many_tokens_ = 0;
  std::map<int, int64_t> refusals_;  // by status

  Histogram first_token_seconds_{{0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
                                  1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560}};
  Histogram gap_seconds_ = of_token_gaps();
  Histogram mean_gap_seconds_ = of_token_gaps();
  Histogram whole_seconds_ = of_phases();
  Histogram queue_seconds_ = of_phases();
  Histogram running_seconds_ = of_phases();
  Histogram prefill_seconds_ = of_phases();
  Histogram decode_seconds_ = of_phases();
  Histogram prompt_sizes_ = of_counts();
  Histogram reply_sizes_ = of_counts();
  Histogram longest_reply_sizes_ = of_counts();
};

}  // namespace qwick
