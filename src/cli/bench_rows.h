#pragma once

// What `qwick bench` sends, and how each figure follows from the times at which tokens came.

#include <span>

#include "cli/bench_client.h"
#include "cli/bench_limits.h"

namespace qwick {

enum class Metric {
  kDecodeRate,   // tokens a second from all requests together, while all of them decode
  kDecodeStep,   // the time between two tokens of a request, likewise
  kRound,        // the same, for the tokens that are not accepted drafts
  kFirstToken,   // the time until a request's first token
  kPrefillRate,  // the prompt's tokens over that time
  kOutputRate,   // all output tokens over the whole time
};

struct Row {
  Metric metric;
  const char* label;
};

struct Workload {
  const char* name;
  const char* table;  // "gpu" or "cpu"
  Batch batch;
  std::vector<Row> rows;
  int num_drafts = 0;  // from the MTP head, in each round
};

std::vector<Workload> all_workloads();

const char* unit_of(Metric metric);

// The time that a metric rests on. It is absent if there was no stretch in which every request was decoding.
std::optional<double> measured_seconds(Metric metric, std::span<const Trace> traces);
// The same at the machine's limit. An output rate has none, as a server may overlap prefill and decoding, and
// nor have rounds and cached turns.
std::optional<double> limit_seconds(Metric metric, const Batch& batch, const MachineLimits& limits);
// How many tokens the step behind that limit has.
int limit_tokens(Metric metric, const Batch& batch);
// A time as the metric's figure, in its unit.
double figure_of(Metric metric, const Batch& batch, double seconds);

// `values` must not be empty.
double median(std::vector<double> values);

}  // namespace qwick
