#pragma once

// Which GGUF files of a folder or repository belong together, going by their names.

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/gguf_file.h"

namespace qwick {

// All the shards of NAME-00002-of-00003.gguf, in order. Any other file is its own only shard.
std::vector<std::string> gguf_shards(const std::string& name);

// The GGUF files in a folder and in its subfolders, relative to it.
std::vector<std::string> list_gguf_files(const std::filesystem::path& folder);

bool has_gguf_model(std::span<const std::string> names);

// The first shard of the model that `label` names: a quantisation such as "Q4_K_M", a file, or nothing for
// the usual choice. Throws Error, saying what `place` has, unless exactly one model fits.
std::string choose_gguf_model(std::span<const std::string> names, const std::string& label,
                              const std::string& place);

enum class Companion { kTower, kMtp };

// Those of `names` that lie where a companion of `model` would, the likeliest first.
std::vector<std::string> rank_companions(std::span<const std::string> names, const std::string& model,
                                         Companion kind);
// The same among the files on disk.
std::vector<std::string> find_companions(const std::filesystem::path& model, Companion kind);

// Shapes do not tell the towers of Qwen3.5-27B and Qwen3.6-27B apart. Throws Error if the two files name
// different releases, or sizes that cannot be those of a model and one derived from it.
void expect_same_release(const GgufFile& companion, const GgufFile& model);

}  // namespace qwick
