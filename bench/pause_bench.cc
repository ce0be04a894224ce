// How long prompts make running replies wait, and what keeping that short costs, with dummy weights.
//
//   build/pause_bench tests/data/models/Qwen3.5-35B-A3B-FP8 --prompt 262000 --requests 256

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "backend/device.h"
#include "checkpoint/checkpoint.h"
#include "engine/step_loop.h"

namespace qwick {
namespace {

struct Options {
  std::string folder;
  int prompt_tokens = 8192;
  int num_requests = 8;
  int request_tokens = 1024;
  int reply_tokens = 128;
};

class Bench {
 public:
  explicit Bench(const std::string& folder)
      : model_(folder, LoadFormat::kDummy),
        plan_(plan_memory(*backend_, model_.config(), model_.tensors(),
                          {.speculation = {{DraftMethod::kOff}}})),
        decoder_(*backend_, model_.config(), model_.tensors(), plan_.limits, plan_.cache.num_pages),
        rules_{model_.config().vocab_size, plan_.limits.max_length} {}

  // Returns its seconds, and leaves the pauses of the reply.
  double prefill_beside_a_reply(int prompt_tokens, std::vector<double>& pauses) {
    Scheduler scheduler(plan_);
    double last = 0;
    add(scheduler, 16, plan_.limits.max_length, [&](const Output&) {
      const double before = std::exchange(last, steady_seconds());
      pauses.push_back(last - before);
    });
    while (pauses.size() < 8) step(scheduler);
    pauses.clear();
    bool is_done = false;
    const double start = steady_seconds();
    add(scheduler, prompt_tokens, 1, [&](const Output&) { is_done = true; });
    while (!is_done) step(scheduler);
    const double seconds = steady_seconds() - start;
    while (scheduler.num_rounds_in_flight() > 0) finish_oldest_step(scheduler, *backend_);
    return seconds;
  }

  // Returns the output tokens a second.
  double serve_at_once(const Options& options, bool is_paced) {
    MemoryPlan plan = plan_;
    if (!is_paced) plan.max_pause_seconds = kNoLimitSeconds;
    Scheduler scheduler(plan);
    const double start = steady_seconds();
    for (int i = 0; i < options.num_requests; ++i) {
      add(scheduler, options.request_tokens, options.reply_tokens, [](const Output&) {});
    }
    while (!scheduler.is_idle()) step(scheduler);
    return options.num_requests * options.reply_tokens / (steady_seconds() - start);
  }

 private:
  void add(Scheduler& scheduler, int num_tokens, int max_tokens, OutputHandler handler) {
    Request request{.max_tokens = max_tokens, .sampling = {.temperature = 0}, .ignore_eos = true};
    for (int i = 0; i < num_tokens; ++i) {
      request.prompt.push_back(static_cast<TokenId>(random_bits(next_id_, i) % rules_.vocab_size));
    }
    scheduler.add(next_id_++, std::make_shared<const Job>(std::move(request), std::move(handler), rules_));
  }

  void step(Scheduler& scheduler) { run_round(scheduler, decoder_, *backend_, max_rounds_in_flight_); }

  const std::unique_ptr<Backend> backend_ = open_backend({});
  const int max_rounds_in_flight_ = backend_->traits().max_steps_in_flight;
  const Checkpoint model_;
  const MemoryPlan plan_;
  Decoder decoder_;
  const ModelRules rules_;
  RequestId next_id_ = 0;
};

void run(const Options& options) {
  Bench bench(options.folder);
  Options warm_up = options;
  warm_up.reply_tokens = 2;
  warm_up.request_tokens = std::min(options.request_tokens, 100);
  bench.serve_at_once(warm_up, false);

  std::vector<double> pauses;
  const double seconds = bench.prefill_beside_a_reply(options.prompt_tokens, pauses);
  std::ranges::sort(pauses);
  fmt::print(
      "A prompt of {} tokens beside a reply: {:.2f} s, with {} pauses; median {:.0f} ms, 95% {:.0f} ms, "
      "longest {:.0f} ms\n",
      options.prompt_tokens, seconds, pauses.size(), 1e3 * pauses[pauses.size() / 2],
      1e3 * pauses[pauses.size() * 95 / 100], 1e3 * pauses.back());
  for (const bool is_paced : {false, true}) {
    fmt::print("{} requests at once, with {} chunks: {:.1f} tok/s\n", options.num_requests,
               is_paced ? "paced" : "whole", bench.serve_at_once(options, is_paced));
  }
}

}  // namespace
}  // namespace qwick

int main(int argc, char** argv) try {
  CLI::App app("Times the pauses that prompts cause in running replies");
  qwick::Options options;
  app.add_option("folder", options.folder, "A folder with a config.json")->required();
  app.option_defaults()->always_capture_default();
  const auto add_count = [&](const char* name, int& value, const char* help) {
    app.add_option(name, value, help)->check(CLI::Range(1, 1 << 20));
  };
  add_count("--prompt", options.prompt_tokens, "Tokens of the long prompt");
  add_count("--requests", options.num_requests, "Requests that arrive at once");
  add_count("--request-tokens", options.request_tokens, "Of each of their prompts");
  add_count("--reply-tokens", options.reply_tokens, "Of each of their replies");
  CLI11_PARSE(app, argc, argv);
  qwick::run(options);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "error: %s\n", failure.what());
  return 1;
}
