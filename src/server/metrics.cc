#include "server/metrics.h"

#include "server/admission.h"

namespace qwick {
namespace {

void write_load(const EngineLoad& load, const MemoryPlan& plan, PrometheusWriter& writer) {
  writer.gauge("vllm:num_requests_running", "Sequences that have a slot.").sample(load.num_running);
  writer.gauge("vllm:num_requests_waiting", "Sequences that wait for one.").sample(load.num_waiting);
  writer.gauge("vllm:kv_cache_usage_perc", "The share of KV pages that running sequences hold, from 0 to 1.")
      .sample(static_cast<double>(load.num_leased_pages) / plan.cache.num_pages);
  writer.gauge("vllm:cache_config_info", "The KV cache's size, in the labels.")
      .sample(1, fmt::format(R"(block_size="{}",num_gpu_blocks="{}",enable_prefix_caching="{}")", kPageTokens,
                             plan.cache.num_pages, plan.cache.keeps_prefixes ? "True" : "False"));
  writer.counter("vllm:num_preemptions_total", "Sequences that gave up their pages.")
      .sample(load.num_preemptions);
  writer.counter("vllm:corrupted_requests_total", "Sequences whose logits were not finite.")
      .sample(load.num_not_finite);
  writer.counter("vllm:spec_decode_num_drafts_total", "Runs of drafted tokens.").sample(load.num_guesses);
  writer.counter("vllm:spec_decode_num_draft_tokens_total", "Drafted tokens.").sample(load.num_drafts);
  writer.counter("vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens that were kept.")
      .sample(load.num_accepted_drafts);
}

}  // namespace

Histogram Metrics::of_phases() {
  return Histogram(
      {0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680});
}

// The first three are ours, as a GPU is well below vLLM's first.
Histogram Metrics::of_token_gaps() {
  return Histogram({0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3,
                    0.4,   0.5,    0.75,  1,    2.5,   5,    7.5,   10,  20,   40,  80});
}

Histogram Metrics::of_counts() {
  std::vector<double> bounds;
  for (int power = 1; power < 1'000'000; power *= 10)
    bounds.insert(bounds.end(), {1. * power, 2. * power, 5. * power});
  return Histogram(std::move(bounds));
}

void Metrics::add_output(const Output& output, double time, ChoiceRecord& choice) {
  const Savings before = std::exchange(choice.savings, output.savings);
  if (output.finish >= Finish::kCancelled) return;
  const std::lock_guard lock(mutex_);
  if (choice.first_output == 0) {
    choice.first_output = time;
    first_token_seconds_.add(time - choice.arrival);
    prompt_tokens_ += choice.num_prompt_tokens;
    cached_tokens_ += output.savings.cached_tokens;
    media_ += choice.num_media;
    encoded_media_ += std::min(output.savings.encoded_media, choice.num_media);
  } else if (!choice.was_draft) {
    gap_seconds_.add(time - choice.last_output);
  }
  choice.last_output = time;
  choice.was_draft = output.savings.accepted_drafts > before.accepted_drafts;
  if (!output.token) return;
  ++choice.num_tokens;
  ++generated_tokens_;
}

void Metrics::end_choice(const ChoiceRecord& choice, FinishReason reason) {
  const std::lock_guard lock(mutex_);
  ++endings_[static_cast<size_t>(reason)];
  const double start = choice.savings.start_seconds;
  if (choice.first_output == 0 || start == 0) return;
  whole_seconds_.add(choice.last_output - choice.arrival);
  queue_seconds_.add(start - choice.arrival);
  running_seconds_.add(choice.last_output - start);
  prefill_seconds_.add(choice.first_output - start);
  decode_seconds_.add(choice.last_output - choice.first_output);
  if (choice.num_tokens > 1)
    mean_gap_seconds_.add((choice.last_output - choice.first_output) / (choice.num_tokens - 1));
  prompt_sizes_.add(choice.num_prompt_tokens);
  reply_sizes_.add(choice.num_tokens);
}

void Metrics::end_request(int most_tokens, int64_t parser_recoveries) {
  const std::lock_guard lock(mutex_);
  if (most_tokens > 0) longest_reply_sizes_.add(most_tokens);
  parser_recoveries_ += parser_recoveries;
}

void Metrics::count_hang_up() {
  const std::lock_guard lock(mutex_);
  ++hang_ups_;
}

void Metrics::count_refusal(const ApiError& error) {
  const std::lock_guard lock(mutex_);
  ++refusals_[error.status()];
  if (error.code() == kTooManyRequests) ++too_many_requests_;
  if (error.code() == kTooManyTokens) ++too_many_tokens_;
}

void Metrics::write(const Engine& engine, PrometheusWriter& writer) const {
  write_load(engine.load(), engine.plan(), writer);
  const std::lock_guard lock(mutex_);
  writer.counter("vllm:prompt_tokens_total", "Prompt tokens, cached or not.").sample(prompt_tokens_);
  writer.counter("vllm:prompt_tokens_cached_total", "Prompt tokens that were not computed.")
      .sample(cached_tokens_);
  writer.counter("vllm:generation_tokens_total", "Generated tokens.").sample(generated_tokens_);
  writer.counter("vllm:prefix_cache_queries_total", "Tokens looked for in the prefix cache.")
      .sample(engine.plan().cache.keeps_prefixes ? prompt_tokens_ : 0);
  writer.counter("vllm:prefix_cache_hits_total", "Tokens found there.").sample(cached_tokens_);
  writer.counter("vllm:mm_cache_queries_total", "Pictures and pairs of frames in prompts.").sample(media_);
  writer.counter("vllm:mm_cache_hits_total", "Those that were not encoded.").sample(media_ - encoded_media_);

  writer.counter("vllm:request_success_total", "Sequences that have ended.");
  for (size_t i = 0; const char* reason : {"stop", "length", "abort", "error"})
    writer.sample(endings_[i++], label("finished_reason", reason));
  writer.counter("vllm:admission_rejections_total", "Requests that the queue had no room for.");
  writer.sample(too_many_requests_, label("reason", kTooManyRequests));
  writer.sample(too_many_tokens_, label("reason", kTooManyTokens));
  writer.counter("qwick:refused_requests_total", "Requests that never reached the engine.");
  for (const auto& [status, count] : refusals_) writer.sample(count, label("status", std::to_string(status)));
  writer.counter("qwick:cancelled_requests_total", "Requests whose clients left.").sample(hang_ups_);
  writer.counter("qwick:parser_recoveries_total", "Tool calls that were malformed or out of place.")
      .sample(parser_recoveries_);

  writer.histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.",
                   first_token_seconds_);
  writer.histogram("vllm:inter_token_latency_seconds", "Between a sequence's steps.", gap_seconds_);
  writer.histogram("vllm:request_time_per_output_token_seconds", "A sequence's mean time for a token.",
                   mean_gap_seconds_);
  writer.histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.", whole_seconds_);
  writer.histogram("vllm:request_queue_time_seconds", "From arrival to a slot.", queue_seconds_);
  writer.histogram("vllm:request_inference_time_seconds", "From a slot to the last token.", running_seconds_);
  writer.histogram("vllm:request_prefill_time_seconds", "From a slot to the first token.", prefill_seconds_);
  writer.histogram("vllm:request_decode_time_seconds", "From the first token to the last.", decode_seconds_);
  writer.histogram("vllm:request_prompt_tokens", "A sequence's prompt.", prompt_sizes_);
  writer.histogram("vllm:request_generation_tokens", "A sequence's reply.", reply_sizes_);
  writer.histogram("vllm:request_max_num_generation_tokens", "A request's longest reply.",
                   longest_reply_sizes_);
}

}  // namespace qwick
