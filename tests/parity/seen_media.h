#pragma once

#include <fstream>

#include "base/json.h"
#include "base/mapped_file.h"
#include "model/vision_tower.h"

namespace qwick::checks {

// A picture or a video of a script.
struct MediumFile {
  explicit MediumFile(const Json& medium)
      : rows(medium.at("rows")),
        columns(medium.at("columns")),
        positions(medium.at("positions").get<std::vector<int>>()),
        file(std::make_shared<MappedFile>(medium.at("file").get<std::string>())) {
    const size_t size = file->text().size() / positions.size();
    for (size_t i = 0; i < positions.size(); ++i) {
      groups.emplace_back(reinterpret_cast<const uint8_t*>(&file->text()[i * size]), size);
    }
  }

  int rows;  // of tokens
  int columns;
  std::vector<int> positions;  // of each group's first token
  std::shared_ptr<MappedFile> file;
  std::vector<GroupPixels> groups;
};

// The encoded pictures and videos of one text, which every slot of a script follows.
class SeenMedia {
 public:
  // Writes all embeddings, as FP32, to the script's "embeddings_file".
  SeenMedia(const Json& script, const VisionModel& model, Backend& backend)
      : width_(model.config.shape.output_width) {
    int max_tokens = 0;
    for (const Json& medium : script.at("media")) {
      max_tokens = std::max(max_tokens, medium.at("rows").get<int>() * medium.at("columns").get<int>());
    }
    const VisionTower tower(backend, model);
    VisionEncoder encoder(backend, tower, max_tokens);
    for (const Json& medium : script.at("media")) encode(MediumFile(medium), encoder);

    std::ofstream file(script.at("embeddings_file").get<std::string>(), std::ios::binary);
    for (const uint16_t bits : embeddings_) {
      const float value = bf16_to_float(bits);
      file.write(reinterpret_cast<const char*>(&value), sizeof(value));
    }
  }

  // Gives the plan's next row what its position in the text calls for.
  void add_row(int position, StepPlan& plan) const {
    const auto row = static_cast<int32_t>(plan.rope_shifts.size());
    if (position >= std::ssize(places_)) {
      const int32_t shift = counter_ - static_cast<int>(places_.size());
      plan.rope_shifts.push_back({{shift, shift, shift}});
      return;
    }
    const auto& [axes, embedding] = places_[position];
    plan.rope_shifts.push_back({{axes[0] - position, axes[1] - position, axes[2] - position}});
    if (embedding < 0) return;
    const auto values = std::span(embeddings_).subspan(embedding * width_, width_);
    plan.embedded_rows.push_back(row);
    plan.embeddings.insert(plan.embeddings.end(), values.begin(), values.end());
  }

 private:
  struct Place {
    std::array<int, 3> axes;
    int embedding = -1;
  };

  void encode(const MediumFile& medium, VisionEncoder& encoder) {
    const auto& [rows, columns, positions, file, groups] = medium;
    int num_tokens = static_cast<int>(embeddings_.size() / width_);
    for (const int position : positions) {
      for (; std::ssize(places_) < position; ++counter_) places_.push_back({{counter_, counter_, counter_}});
      for (int i = 0; i < rows * columns; ++i) {
        places_.push_back({{counter_, counter_ + i / columns, counter_ + i % columns}, num_tokens++});
      }
      counter_ += std::max(rows, columns);
    }
    const size_t first = embeddings_.size();
    embeddings_.resize(num_tokens * width_);
    encoder.start(rows, columns, groups, std::span(embeddings_).subspan(first));
    // Slices of every size, from the smallest on.
    for (double budget = 1; !encoder.work(budget);) budget *= 8;
  }

  size_t width_;
  int counter_ = 0;  // RoPE's position after `places_`
  std::vector<Place> places_;
  std::vector<uint16_t> embeddings_;
};

}  // namespace qwick::checks
