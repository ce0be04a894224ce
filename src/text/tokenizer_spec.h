#pragma once

// What defines a byte-level BPE tokenizer, whichever kind of file it came from.

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace qwick {

constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";

// A string that is cut out of the text before anything else happens to it.
struct AddedToken {
  TokenId id = 0;
  std::string text;
  bool is_special = false;
  bool is_normalized = false;  // looked for after the others, in normalised text
};

struct TokenizerSpec {
  // Both are in the printable byte-level alphabet, in which "Ġ" stands for a space.
  std::vector<std::string> vocabulary;             // by id; empty where an id has no entry
  std::vector<std::array<std::string, 2>> merges;  // best first

  std::vector<AddedToken> added_tokens;
  bool uses_nfc = false;
  // Each pattern cuts the pieces that the one before left, into its matches and what lies between them.
  std::vector<std::string> split_patterns;
  bool ignores_merges = false;  // a piece that is in the vocabulary is one token, whatever the merges say

  // What goes around a raw prompt, such as a BOS token.
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;

  std::map<std::string, std::string> named_tokens;  // such as "eos_token" -> "<|im_end|>"
};

// What the ByteLevel pre-tokenizer splits by: GPT-2's pattern.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Reads a GGUF file, or a folder's tokenizer.json and, where there is one, tokenizer_config.json.
TokenizerSpec read_tokenizer_spec(const std::filesystem::path& model);

class GgufFile;
TokenizerSpec read_gguf_tokenizer_spec(const GgufFile& file);

}  // namespace qwick
