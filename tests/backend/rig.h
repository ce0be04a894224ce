#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/device.h"
#include "tests/backend/table.h"
#include "tests/backend/verdict.h"

namespace qwick::checks {

// Whether QWICK_DEVICE is "cuda". Otherwise the suite runs on each instruction set of the CPU.
bool is_on_cuda();

// Activations that know their shape.
struct Buffer {
  std::unique_ptr<Activations> activations;
  int max_rows = 0;
  int width = 0;

  Activations& operator*() const { return *activations; }
};

// A configured back end, with what every step needs.
class Rig {
 public:
  Rig(const DeviceOptions& options, bool records, const ModelConfig& config, const StepLimits& limits);

  Backend& backend() { return *backend_; }
  const Buffer& residual() const { return residual_; }
  const Buffer& logits() const { return logits_; }

  Buffer make_buffer(int width, Precision precision);
  std::unique_ptr<Vector> load_if_any(std::span<const float> values);
  // The operations as they are, or recorded, as this rig runs them.
  std::function<void()> prepare(std::function<void()> operations);

  // Begins a step and embeds its tokens, as zeros.
  void begin(const StepPlan& plan);
  std::vector<TokenResult> finish(const TokenMasks& masks = {});

  // Rows just past the written ones become NaN, so that a kernel that uses them shows it.
  void write(const Table& values, const Buffer& buffer);
  void poison(int num_rows, const Buffer& buffer);
  Table read(const Buffer& buffer, int num_rows);

 private:
  std::unique_ptr<Backend> backend_;
  bool records_;
  int max_rows_;
  std::unique_ptr<Matrix> embedding_;
  Buffer residual_;
  Buffer logits_;
};

// Runs a case on each back end under test: on CUDA, once with direct calls and once recorded. A failure or
// an exception in one does not stop the others.
void on_each_backend(const std::string& name, const ModelConfig& config, const StepLimits& limits,
                     const std::function<void(Rig&, Verdict&)>& run);

}  // namespace qwick::checks
