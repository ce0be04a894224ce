#include "model/steering.h"

#include <cstring>
#include <queue>

#include "base/error.h"
#include "model/decoder.h"

namespace qwick {
namespace {

// All ranks run the same program, so values travel as their bytes. A list has its length before it.
struct Writer {
  std::vector<std::byte>& message;

  void put(std::span<const std::byte> bytes) const {
    message.insert(message.end(), bytes.begin(), bytes.end());
  }
  void operator()(const auto& value) const { put(std::as_bytes(std::span(&value, 1))); }
  template <typename T>
  void operator()(const std::vector<T>& list) const {
    (*this)(list.size());
    put(std::as_bytes(std::span(list)));
  }
};

struct Reader {
  std::span<const std::byte> rest;

  const std::byte* take(size_t count, size_t size) {
    if (count > rest.size() / size) throw Error("rank 0 runs another version of qwick");
    return std::exchange(rest, rest.subspan(count * size)).data();
  }
  void operator()(auto& value) { std::memcpy(&value, take(1, sizeof(value)), sizeof(value)); }
  template <typename T>
  void operator()(std::vector<T>& list) {
    size_t count = 0;
    (*this)(count);
    const std::byte* bytes = take(count, sizeof(T));
    list.resize(count);
    if (count > 0) std::memcpy(list.data(), bytes, count * sizeof(T));
  }
};

// Naming every member makes a new one a compile error here.
void visit_steered(auto& plan, auto&& visit) {
  auto& [draft_depth, transfers, sequences, tokens, rope_shifts, embedded_rows, embeddings, pages, snapshots,
         logit_rows, biases, history_resets, history_tokens] = plan;
  const auto visit_all = [&](auto&... members) { (visit(members), ...); };
  visit_all(draft_depth, transfers, sequences, tokens, rope_shifts, embedded_rows, embeddings, pages,
            snapshots, logit_rows);
}

struct DecoderSizes {
  StepLimits limits;
  int num_pages = 0;
};

}  // namespace

Steering::Steering(Ranks& ranks, const StepLimits& limits, int num_pages) : ranks_(ranks) {
  Writer{message_}(DecoderSizes{limits, num_pages});
  ranks_.send(message_);
}

Steering::~Steering() {
  try {
    ranks_.send({});
  } catch (const Error&) {
    // A rank is gone, so the launcher ends the rest.
  }
}

void Steering::send(const StepPlan& plan) {
  message_.clear();
  visit_steered(plan, Writer{message_});
  ranks_.send(message_);
}

bool receive_plan(Ranks& ranks, StepPlan& plan) {
  Reader reader{ranks.receive()};
  if (reader.rest.empty()) return false;
  visit_steered(plan, reader);
  return true;
}

void follow(Backend& backend, const ModelConfig& config, const ModelTensors& tensors) {
  Ranks& ranks = *backend.ranks();
  DecoderSizes sizes;
  Reader{ranks.receive()}(sizes);
  Decoder decoder(backend, config, tensors, sizes.limits, sizes.num_pages);

  std::queue<bool> in_flight;  // whether each step counts, which a draft step does not
  int num_counted = 0;
  const auto collect = [&] {
    backend.collect_step();
    num_counted -= in_flight.front() ? 1 : 0;
    in_flight.pop();
  };
  const int most_counted = backend.traits().max_steps_in_flight;
  for (StepPlan plan; receive_plan(ranks, plan);) {
    while (num_counted >= most_counted || std::ssize(in_flight) >= most_counted * (kMaxDrafts + 1)) collect();
    decoder.forward(plan);
    backend.end_step(decoder.logits());
    in_flight.push(plan.draft_depth < 0);
    num_counted += in_flight.back() ? 1 : 0;
  }
  while (!in_flight.empty()) collect();
}

}  // namespace qwick
