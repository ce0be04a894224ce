#include "tests/backend/rig.h"

#include <algorithm>
#include <limits>

#include "tests/support/device.h"

namespace qwick::checks {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int kGuardRows = 16;

struct Variant {
  std::string name;
  DeviceOptions options;
  bool records = false;
};

std::vector<Variant> variants() {
  if (is_on_cuda()) return {{"cuda", {Device::kCuda}}, {"cuda recorded", {Device::kCuda}, true}};
  std::vector<Variant> all;
  // The first gets three threads, which split few widths evenly, and the others one.
  for (const std::string& name : cpu_instruction_sets()) {
    all.push_back({name, {Device::kCpu, all.empty() ? 3 : 1, name}, true});
  }
  return all;
}

}  // namespace

bool is_on_cuda() { return test_device() == Device::kCuda; }

Rig::Rig(const DeviceOptions& options, bool records, const ModelConfig& config, const StepLimits& limits)
    : backend_(open_backend(options)), records_(records), max_rows_(limits.max_rows) {
  backend_->configure(config, limits);
  const std::vector<std::byte> zeros(sizeof(uint16_t) * config.vocab_size * config.hidden_size);
  embedding_ = backend_->load_matrix(
      {{{.rows = config.vocab_size, .columns = config.hidden_size, .values = zeros.data()}}});
  residual_ = make_buffer(config.hidden_size, Precision::kFull);
  logits_ = {backend_->make_activations(limits.max_logit_rows, config.vocab_size, Precision::kFull),
             limits.max_logit_rows, config.vocab_size};
}

Buffer Rig::make_buffer(int width, Precision precision) {
  return {backend_->make_activations(max_rows_, width, precision), max_rows_, width};
}

std::unique_ptr<Vector> Rig::load_if_any(std::span<const float> values) {
  return values.empty() ? nullptr : backend_->load_vector(values);
}

std::function<void()> Rig::prepare(std::function<void()> operations) {
  return records_ ? backend_->record(std::move(operations)) : operations;
}

void Rig::begin(const StepPlan& plan) {
  backend_->begin_step(plan);
  backend_->embed(*embedding_, *residual_);
}

std::vector<TokenResult> Rig::finish(const TokenMasks& masks) {
  backend_->end_step(*logits_, masks);
  return backend_->collect_step();
}

void Rig::write(const Table& values, const Buffer& buffer) {
  Table guarded(std::min(values.rows + kGuardRows, buffer.max_rows), buffer.width, kNan);
  std::ranges::copy(values.values, guarded.values.begin());
  backend_->write(guarded.values, *buffer);
}

void Rig::poison(int num_rows, const Buffer& buffer) {
  backend_->write(Table(num_rows, buffer.width, kNan).values, *buffer);
}

Table Rig::read(const Buffer& buffer, int num_rows) {
  return {buffer.width, backend_->read(*buffer, num_rows)};
}

void on_each_backend(const std::string& name, const ModelConfig& config, const StepLimits& limits,
                     const std::function<void(Rig&, Verdict&)>& run) {
  for (const Variant& variant : variants()) {
    Verdict verdict(name + " on " + variant.name);
    try {
      Rig rig(variant.options, variant.records, config, limits);
      run(rig, verdict);
    } catch (const std::exception& error) {
      verdict.fail("threw", error.what());
    }
  }
}

}  // namespace qwick::checks
