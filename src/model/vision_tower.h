#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/vision_backend.h"
#include "checkpoint/vision_tensors.h"

namespace qwick {

// What a VisionTower takes on its device. Each VisionEncoder takes Backend::vision_bytes besides.
size_t vision_weight_bytes(const VisionConfig& config);

// The arithmetic of encoding a grid, with two operations to a multiply and add.
double vision_operations(const VisionConfig& config, const PatchGrid& grid);

// A tower's weights on a back end, which must outlive it.
struct VisionTower {
  struct Block {
    VisionStageWeights attention;
    VisionStageWeights mlp;
  };

  // `on_progress` gets numbers of bytes that add up to vision_weight_bytes.
  VisionTower(Backend& backend, const VisionModel& model,
              const std::function<void(size_t)>& on_progress = {});

  int num_blocks() const { return static_cast<int>(blocks.size()); }

  VisionShape shape;
  PatchWeights patches;
  std::vector<Block> blocks;
  VisionStageWeights merger;
};

// Encodes one job at a time, in slices between which the decoder can run. Several can share a tower.
class VisionEncoder {
 public:
  // Reserves all the memory that it needs. The back end and the tower must outlive it.
  VisionEncoder(Backend& backend, const VisionTower& tower, int max_tokens);

  int max_tokens() const { return max_tokens_; }

  // Abandons any job under way, and takes a picture or some pairs of frames. Each group is `rows` by
  // `columns` tokens, which must be at most max_tokens; there may be any number of them. `out` is
  // [groups, rows, columns, hidden] in BF16. It and the pixels must last until the job is done or abandoned.
  void start(int rows, int columns, std::vector<GroupPixels> groups, std::span<uint16_t> out);

  // Does about this many operations, and always some. Returns true once `out` is complete. Before then the
  // device may still be at work when it returns.
  bool work(double budget);
  // Returns once the slices so far are done.
  void wait() { device_->wait(); }
  // Lets go of the job's memory.
  void abandon();

 private:
  void begin_pass(int first_group);
  void run(PatchRange range);

  const VisionTower& tower_;
  int max_tokens_;
  std::unique_ptr<VisionBackend> device_;
  std::vector<GroupPixels> groups_;  // empty with no job
  std::span<uint16_t> out_;
  // A pass is as many of the groups as fit the device's memory.
  PatchGrid pass_;
  int first_group_ = 0;
  int sweep_ = 0;  // each covers all of the pass's patches before the next begins
  int next_patch_ = 0;
};

}  // namespace qwick
