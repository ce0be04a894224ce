// The tiny model's GGUF files, which llama.cpp's converter and quantiser made, whole and damaged.

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>

#include "checkpoint/gguf_file.h"
#include "tests/checkpoint/model_folder.h"

namespace qwick {
namespace {

using testing::HasSubstr;

const std::filesystem::path kModel = "tiny-model/gguf/tiny-IQ2_M.gguf";
const std::filesystem::path kTower = "tiny-model/gguf/mmproj-F16.gguf";

template <typename T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// Overwrites what follows the first occurrence of a key or of a tensor's name, `skip` bytes on.
std::string patched(std::string file, std::string_view name, size_t skip, const std::string& bytes) {
  return file.replace(file.find(name) + name.size() + skip, bytes.size(), bytes);
}

std::string with_count(const std::string& file, std::string_view key, uint32_t value) {
  return patched(file, key, sizeof(uint32_t), bytes_of(value));
}

std::string renamed(std::string file, std::string_view name, std::string_view other) {
  return file.replace(file.find(name), name.size(), other);
}

size_t header_bytes(const std::filesystem::path& path) {
  const GgufFile file(path);
  size_t first = SIZE_MAX;
  for (const auto& [name, tensor] : file.tensors()) first = std::min(first, tensor.offset);
  return first;
}

// Of the difference, relative to that of `expected`.
double relative_norm(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (actual.size() != expected.size()) return INFINITY;
  double error = 0;
  double total = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    total += std::pow(expected[i], 2);
  }
  return std::sqrt(error / total);
}

class Gguf : public testing::Test {
 protected:
  Checkpoint open(const std::string& name, const ConfigOverrides& overrides = {}) const {
    return Checkpoint(folder_.path() / name, LoadFormat::kSafetensors, overrides);
  }

  const ModelFolder folder_;
  const std::string model_ = read_file(kModel);
  const std::string tower_ = read_file(kTower);
};

TEST_F(Gguf, HoldsWhatTheSafetensorsDo) {
  const Checkpoint gguf(kModel);
  const Checkpoint original("tiny-model/model");
  EXPECT_EQ(gguf.config().layers, original.config().layers);
  EXPECT_EQ(gguf.config().rope_frequencies, original.config().rope_frequencies);
  EXPECT_EQ(gguf.config().norm_epsilon, original.config().norm_epsilon);
  EXPECT_EQ(gguf.account().decoder.count, GgufFile(kModel).tensors().size());
  EXPECT_EQ(gguf.tensors().final_norm, original.tensors().final_norm);
  const MtpTensors mtp = gguf.tensors().mtp.value_or(MtpTensors{});
  const MtpTensors expected = original.tensors().mtp.value_or(MtpTensors{});
  EXPECT_EQ(mtp.embedding_norm, expected.embedding_norm);
  EXPECT_EQ(mtp.hidden_norm, expected.hidden_norm);
  EXPECT_EQ(mtp.final_norm, expected.final_norm);
  EXPECT_LT(relative_norm(mtp.input.decode(), expected.input.decode()), 0.01);  // Q8_0

  ASSERT_NE(gguf.vision(), nullptr) << gguf.why_no_vision();
  const auto& [config, tensors] = *gguf.vision();
  const auto& [own_config, own] = *original.vision();
  EXPECT_EQ(config.tokens.start, own_config.tokens.start);
  EXPECT_EQ(config.tokens.end, own_config.tokens.end);
  EXPECT_EQ(config.tokens.image_pad, own_config.tokens.image_pad);
  EXPECT_EQ(config.tokens.video_pad, own_config.tokens.video_pad);
  EXPECT_EQ(config.shape.pixel_scales, own_config.shape.pixel_scales);
  EXPECT_EQ(tensors.positions, own.positions);
  // F16 holds all but the smallest of BF16's values.
  EXPECT_LT(relative_norm(tensors.patch_weights, own.patch_weights), 1e-5);
  for (const auto& [stage, other] : {std::pair{&tensors.blocks[1].attention, &own.blocks[1].attention},
                                     {&tensors.blocks[0].mlp, &own.blocks[0].mlp},
                                     {&tensors.merger, &own.merger}}) {
    EXPECT_EQ(stage->norm.gain, other->norm.gain);
    EXPECT_EQ(stage->input.bias, other->input.bias);
    EXPECT_LT(relative_norm(stage->input.weights.decode(), other->input.weights.decode()), 1e-5);
    EXPECT_LT(relative_norm(stage->output.weights.decode(), other->output.weights.decode()), 1e-5);
  }
}

TEST_F(Gguf, OverridesApply) {
  EXPECT_EQ(Checkpoint(kModel, LoadFormat::kSafetensors, {.yarn_factor = 2}).config().max_positions, 65536);
  EXPECT_EQ(
      Checkpoint(kModel, LoadFormat::kDummy, {R"({"num_experts": 7})"}).config().feed_forward.num_experts, 7);
  EXPECT_EQ(Checkpoint(kModel, LoadFormat::kSafetensors, {.language_model_only = true}).vision(), nullptr);
  EXPECT_THAT(error_of([] { Checkpoint(kModel, LoadFormat::kSafetensors, {.quantization = "fp8"}); }),
              HasSubstr("a GGUF file is used as it is"));
}

TEST_F(Gguf, TheTowerIsFoundOnlyIfItFits) {
  constexpr const char* kName = "Q8_0/Qwen3.6-27B-Q8_0.gguf";
  create_directory(folder_.path() / "Q8_0");
  folder_.write(kName, model_);
  EXPECT_THAT(open(kName).why_no_vision(), HasSubstr("no mmproj file lies beside the model"));
  folder_.write("mmproj-Qwen3.5-27B-F16.gguf", tower_);
  EXPECT_THAT(open(kName).why_no_vision(), HasSubstr("its name says 3.5, not 3.6"));
  EXPECT_NE(open(kName, {.mmproj = folder_.path() / "mmproj-Qwen3.5-27B-F16.gguf"}).vision(), nullptr);
  folder_.write("mmproj-BF16.gguf", with_count(tower_, "projection_dim", 512));
  EXPECT_THAT(open(kName).why_no_vision(), HasSubstr("this tower belongs to another model"));
  EXPECT_THAT(error_of([&] { open(kName, {.mmproj = folder_.path() / "mmproj-BF16.gguf"}); }),
              HasSubstr("projection_dim is 512"));
  folder_.write("mmproj-F32.gguf", tower_);
  EXPECT_NE(open(kName).vision(), nullptr);
}

TEST_F(Gguf, APrunedModelTakesItsParentsTower) {
  constexpr const char* kName = "Qwen3.5-28B-A3B-REAP-Q8_0.gguf";
  folder_.write(kName, model_);
  folder_.write("mmproj-Qwen3.5-2B-BF16.gguf", tower_);
  EXPECT_THAT(open(kName).why_no_vision(), HasSubstr("its name says 2b, not 28b"));
  folder_.write("mmproj-Qwen3.5-35B-A3B-F16.gguf", tower_);
  EXPECT_NE(open(kName).vision(), nullptr);
}

TEST_F(Gguf, OllamasLayoutIsNamed) {
  // The name is five bytes shorter, which the header's padding makes up for.
  std::string file = renamed(model_, "blk.0.ssm_dt.bias", "blk.0.ssm_dt");
  file.replace(file.find("blk.0.ssm_dt") - sizeof(uint64_t), sizeof(uint64_t), bytes_of<uint64_t>(12));
  file.insert(header_bytes(kModel) - 5, 5, '\0');
  folder_.write("sha256-0123", file);
  EXPECT_THAT(error_of([&] { open("sha256-0123"); }), HasSubstr("is in Ollama's own layout"));
}

TEST_F(Gguf, FaultsAreNamed) {
  constexpr std::string_view kHead = "output.weight";  // of two dimensions
  constexpr size_t kType = sizeof(uint32_t) + 2 * sizeof(uint64_t);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is truncated"},
      {model_.substr(0, 1000), "is truncated"},
      {model_.substr(0, model_.size() - 64), "and needs at least 64 more"},
      {"<!DOCTYPE html>", "is not a GGUF file"},
      {"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"},
      {patched(model_, "GGUF", 0, bytes_of(1)), "version 1"},
      {patched(model_, "GGUF", 0, bytes_of(3 << 24)), "big-endian"},
      {patched(model_, "GGUF", 4, bytes_of(UINT64_MAX)), "it claims 18446744073709551615 tensors"},
      {patched(model_, "ggml.tokens", 8, bytes_of(uint64_t{1} << 40)), "items in an array"},
      {patched(model_, kHead, kType, bytes_of(40)), "output.weight has the type 40 (NVFP4)"},
      {patched(model_, kHead, kType, bytes_of(144)), "type 144 (perhaps ik_llama.cpp's own)"},
      {patched(model_, kHead, 4, bytes_of(int64_t{100})), "are not whole blocks of Q5_K"},
      {patched(model_, kHead, 4, bytes_of(int64_t{1} << 60)), "impossible shape"},
      {patched(model_, kHead, 12, bytes_of(int64_t{2000})),
       "has shape [2000, 256], but the file's keys call for [2048, 256]"},
      {patched(model_, kHead, kType + 4, bytes_of(int64_t{32})), "overlaps another tensor"},
      {patched(model_, kHead, kType + 4, bytes_of(int64_t{-32})), "impossible offset"},
      {renamed(model_, "qwen35moe", "qwen3vlmo"), R"(general.architecture is "qwen3vlmo")"},
      {renamed(model_, "ssm.group_count", "ssm.other_count"), "qwen35moe.ssm.group_count is missing"},
      {renamed(model_, "blk.2.ssm_out", "blk.1.ssm_out"), "has the tensor blk.1.ssm_out.weight twice"},
      {renamed(model_, "blk.2.ssm_out", "blk.2.ssm_new"), "lacks the tensor blk.2.ssm_out.weight"},
      {renamed(model_, "output.weight", "output.scales"), "do not explain the tensor output.scales"},
      {with_count(model_, "block_count", 1), "block_count is 1"},
      {with_count(model_, "head_count", 0), "head_count is 0"},
      {with_count(model_, "expert_count", 600), "num_experts is 600"},
      {tower_, "is a vision tower, not a model"},
  };
  for (const auto& [bytes, message] : cases) {
    folder_.write("model.gguf", bytes);
    EXPECT_THAT(error_of([&] { open("model.gguf"); }), HasSubstr(message));
  }
}

TEST_F(Gguf, NoBeginningOfAHeaderIsTakenForAllOfIt) {
  const size_t end = header_bytes(kTower) - 32;  // padding follows
  for (size_t size = 0; size < end; ++size) {
    EXPECT_THAT(error_of([&] { GgufFile("a", tower_.substr(0, size), size); }), HasSubstr("is truncated"));
    EXPECT_THROW(GgufFile("a", tower_.substr(0, size), tower_.size()), GgufHeaderGoesOn);
  }
}

TEST_F(Gguf, ExtremeValuesOfAnyKeyAreRefusedOrHarmless) {
  folder_.write("model.gguf", model_);
  folder_.write("tower.gguf", tower_);
  int num_refused = 0;
  for (const auto& [name, sound, prefix] :
       {std::tuple{"model.gguf", &model_, "qwen35moe."}, {"tower.gguf", &tower_, "clip.vision."}}) {
    std::fstream file(folder_.path() / name, std::ios::in | std::ios::out | std::ios::binary);
    for (size_t key = sound->find(prefix); key != std::string::npos; key = sound->find(prefix, key + 1)) {
      const size_t value = key + static_cast<uint8_t>((*sound)[key - sizeof(uint64_t)]) + sizeof(uint32_t);
      for (const std::string& bytes :
           {bytes_of(0), bytes_of(1), bytes_of(512), bytes_of(1 << 20), bytes_of(-1), bytes_of(INT32_MIN),
            bytes_of(3e38F), sound->substr(value, 4)}) {
        file.seekp(static_cast<std::streamoff>(value)) << bytes << std::flush;
        const std::string error =
            error_of([&] { open("model.gguf", {.mmproj = folder_.path() / "tower.gguf"}); });
        EXPECT_THAT(error, testing::AnyOf("", HasSubstr(".gguf")));
        num_refused += error.empty() ? 0 : 1;
      }
    }
  }
  EXPECT_GT(num_refused, 150);
}

TEST_F(Gguf, MutatedHeadersAreRefusedOrReadable) {
  folder_.write("model.gguf", model_);
  folder_.write("tower.gguf", tower_);
  // The tokenizer is most of the model's header, and none of our business here.
  const std::vector<std::tuple<const char*, const std::string*, size_t, size_t>> regions = {
      {"model.gguf", &model_, 0, model_.find("tokenizer.ggml.tokens") + 64},
      {"model.gguf", &model_, model_.find("output.weight"), header_bytes(kModel)},
      {"tower.gguf", &tower_, 0, header_bytes(kTower)}};
  std::mt19937 random(3);
  int num_accepted = 0;
  constexpr int kRounds = 500;
  for (const auto& [name, sound, first, end] : regions) {
    std::fstream file(folder_.path() / name, std::ios::in | std::ios::out | std::ios::binary);
    for (int round = 0; round <= kRounds; ++round) {
      std::string part = sound->substr(first, end - first);
      for (int changes = round < kRounds ? 1 + round % 3 : 0; changes > 0; --changes) {
        char& byte = part[random() % part.size()];
        byte = static_cast<char>(round % 2 == 0 ? byte ^ 1 << random() % 8 : random() % 3 - 1);
      }
      file.seekp(static_cast<std::streamoff>(first)) << part << std::flush;
      error_of([&] {
        const Checkpoint checkpoint = open("model.gguf", {.mmproj = folder_.path() / "tower.gguf"});
        const auto& experts = std::get<ExpertTensors>(checkpoint.tensors().layers.back().feed_forward);
        EXPECT_EQ(experts.shared.down.decode().size(), 256 * 128);
        ++num_accepted;
      });
    }
  }
  EXPECT_GT(num_accepted, 50);
  EXPECT_LT(num_accepted, 1000);
}

}  // namespace
}  // namespace qwick
