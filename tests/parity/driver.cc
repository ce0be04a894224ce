// qwick's side of the parity check, which parity.py runs:
//   parity_driver find MODEL weights|config   prints the model's folder
//   parity_driver run WORK_FOLDER             runs script.json there, and writes logits.f32 and scores.f32

#include <fstream>
#include <nlohmann/json.hpp>

#include "backend/device.h"
#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/find_model.h"
#include "model/decoder.h"
#include "tests/backend/planner.h"
#include "tests/parity/routed_backend.h"

namespace qwick::checks {
namespace {

constexpr int kHubUnavailableStatus = 3;

std::ofstream create(const std::filesystem::path& path) {
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  return file;
}

StepPlan plan_step(const Json& step, Planner& planner) {
  Step turns;
  for (const Json& turn : step.at("turns"))
    turns.push_back({turn.at("slot"), turn.at("num_rows"), turn.at("starts")});
  StepPlan plan = planner.plan(turns);
  step.at("tokens").get_to(plan.tokens);
  for (const int row : step.at("logit_rows")) plan.logit_rows.push_back({.row = row, .target = 0});
  return plan;
}

// Opening the model refuses a damaged or unsupported one before the reference spends time on it.
void find(const std::string& name, bool is_whole) {
  const Checkpoint checkpoint(find_model(name, {.weights = is_whole, .tokenizer = is_whole}),
                              is_whole ? LoadFormat::kSafetensors : LoadFormat::kDummy);
  fmt::print("{}\n", checkpoint.folder().string());
}

void run(const std::filesystem::path& work) {
  const Json script = Json::parse(std::ifstream(work / "script.json"));
  const Checkpoint checkpoint(script.at("model").get<std::string>());
  ModelConfig config = checkpoint.config();
  ModelTensors tensors = checkpoint.tensors();
  config.layers.resize(script.at("num_layers"));
  tensors.layers.resize(config.layers.size());

  std::ofstream logit_log = create(work / "logits.f32");
  std::ofstream score_log = create(work / "scores.f32");
  std::unique_ptr<Backend> backend =
      open_backend({script.at("device") == "cuda" ? Device::kCuda : Device::kCpu});
  if (const Json& choices = script.at("expert_choices"); !choices.empty()) {
    backend = std::make_unique<RoutedBackend>(std::move(backend), choices.get<std::vector<int>>(), score_log);
  }

  const StepLimits limits{script.at("max_rows"), script.at("max_logit_rows"), script.at("num_slots"),
                          script.at("max_length")};
  const int num_pages = limits.num_slots * ceil_div(limits.max_length, kPageTokens);
  Decoder decoder(*backend, config, tensors, limits, num_pages);
  decoder.poison_caches();
  Planner planner(limits.num_slots, num_pages, limits.max_length);
  for (const Json& step : script.at("steps")) {
    const StepPlan plan = plan_step(step, planner);
    decoder.forward(plan);
    if (!plan.logit_rows.empty()) {
      const std::vector<float> logits = backend->read(decoder.logits(), plan.logit_rows.size());
      logit_log.write(reinterpret_cast<const char*>(logits.data()), std::span(logits).size_bytes());
    }
    backend->end_step(decoder.logits());
    backend->collect_step();
  }
  logit_log.close();
  score_log.close();
}

}  // namespace
}  // namespace qwick::checks

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.size() == 3 && arguments[0] == "find") {
      qwick::checks::find(arguments[1], arguments[2] == "weights");
    } else if (arguments.size() == 2 && arguments[0] == "run") {
      qwick::checks::run(arguments[1]);
    } else {
      throw qwick::Error("parity_driver is run by tests/parity/parity.py");
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const qwick::HubUnavailable*>(&error) != nullptr
               ? qwick::checks::kHubUnavailableStatus
               : 1;
  }
}
