#include "text/tokenizer_spec.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/model_file.h"
#include "text/unicode.h"

namespace qwick {
namespace {

// Order means nothing in these files, and this kind finds a key in logarithmic time.
using Tree = nlohmann::json;

constexpr int64_t kMaxTokens = 1 << 21;
constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxPatterns = 16;

TokenId to_token_id(const Tree& id) {
  if (!id.is_number_integer() || id.get<int64_t>() < 0 || id.get<int64_t>() >= kMaxTokens) {
    throw Error("a token's id must be a whole number from 0 to {}, not {}", kMaxTokens - 1, id.dump());
  }
  return id.get<TokenId>();
}

// Builds a file's tree, but sends the model's vocabulary and merges straight to the spec: as a tree they
// would take several times the time and memory.
class TreeReader : public nlohmann::json_sax<Tree> {
 public:
  TreeReader(Tree& root, TokenizerSpec& spec) : root_(root), spec_(spec) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return open(Tree::value_t::object); }
  bool start_array(size_t) override { return open(Tree::value_t::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& key) override {
    key_ = key;
    return true;
  }

  bool string(std::string& value) override {
    if (place_ == Place::kMergePair && pair_size_ < 2) {
      spec_.merges.back()[pair_size_++] = value;
    } else if (const size_t space = value.find(' '); place_ == Place::kMerges && space != std::string::npos) {
      spec_.merges.push_back({value.substr(0, space), value.substr(space + 1)});
    } else {
      add(value);
    }
    return true;
  }

  bool parse_error(size_t, const std::string&, const Tree::exception& error) override {
    throw Error("it is not valid JSON: {}", error.what());
  }

 private:
  enum class Place { kTree, kVocabulary, kMerges, kMergePair };

  bool add(Tree value) {
    if (place_ == Place::kTree) {
      new_node() = std::move(value);
    } else if (place_ == Place::kVocabulary) {
      const size_t id = to_token_id(value);
      if (id >= spec_.vocabulary.size()) spec_.vocabulary.resize(id + 1);
      if (!spec_.vocabulary[id].empty()) throw Error("two tokens have the id {}", id);
      spec_.vocabulary[id] = key_;
    } else {
      throw Error("a merge must be two strings, but one holds {}", value.dump());
    }
    return true;
  }

  Tree& new_node() {
    if (open_.empty()) return root_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool open(Tree::value_t type) {
    const bool is_array = type == Tree::value_t::array;
    if (place_ == Place::kMerges && is_array) {
      place_ = Place::kMergePair;
      pair_size_ = 0;
      spec_.merges.emplace_back();
    } else if (place_ != Place::kTree) {
      add(Tree(type));
    } else if (is_in_model_ && open_.size() == 2 && key_ == (is_array ? "merges" : "vocab")) {
      place_ = is_array ? Place::kMerges : Place::kVocabulary;
    } else {
      if (open_.size() == kMaxDepth) throw Error("it is nested over {} deep", kMaxDepth);
      if (open_.size() == 1) is_in_model_ = key_ == "model";
      Tree& node = new_node() = Tree(type);
      open_.push_back(&node);
    }
    return true;
  }

  bool close() {
    if (place_ == Place::kTree) open_.pop_back();
    place_ = place_ == Place::kMergePair ? Place::kMerges : Place::kTree;
    return true;
  }

  Tree& root_;
  TokenizerSpec& spec_;
  std::vector<Tree*> open_;
  std::string key_;
  Place place_ = Place::kTree;
  bool is_in_model_ = false;
  int pair_size_ = 0;
};

// Null where the key is absent.
const Tree& field(const Tree& object, const char* key) {
  static const Tree kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

// Refuses any value of an option but the one that we implement, which is what its absence means too.
void require(const Tree& object, std::string_view owner, const char* key, const Tree& supported) {
  const Tree& value = field(object, key);
  if (!value.is_null() && value != supported) {
    throw Error("{} with {} = {} is not supported", owner, key, value.dump());
  }
}

// The steps of a stage, which may be null, one step, or a Sequence of them under `key`.
std::vector<const Tree*> steps_of(const Tree& stage, const char* key) {
  if (stage.is_null()) return {};
  if (field(stage, "type") != "Sequence") return {&stage};
  std::vector<const Tree*> steps;
  for (const Tree& part : stage.at(key)) {
    for (const Tree* step : steps_of(part, key)) steps.push_back(step);
  }
  return steps;
}

[[noreturn]] void refuse(std::string_view stage, const Tree& step) {
  throw Error("the {} {} is not supported, only what byte-level BPE needs", stage,
              field(step, "type").dump());
}

void read_model(const Tree& model, TokenizerSpec& spec) {
  require(model, "a model", "type", "BPE");
  require(model, "BPE", "byte_fallback", false);
  require(model, "BPE", "dropout", 0);
  require(model, "BPE", "continuing_subword_prefix", "");
  require(model, "BPE", "end_of_word_suffix", "");
  if (spec.vocabulary.empty()) throw Error("the model has no vocabulary");
  const auto num_byte_tokens = std::ranges::count_if(spec.vocabulary, [](const std::string& entry) {
    return !entry.empty() && first_character(entry).size == entry.size();
  });
  if (num_byte_tokens < 256) require(model, "BPE that lacks some bytes", "unk_token", nullptr);
  spec.ignores_merges = field(model, "ignore_merges") == true;
}

void read_pre_tokenizer(const Tree& stage, TokenizerSpec& spec) {
  bool has_bytes = false;
  for (const Tree* step : steps_of(stage, "pretokenizers")) {
    const Tree& type = field(*step, "type");
    if (has_bytes) throw Error("a pre-tokenizer after ByteLevel is not supported");
    if (type == "Split") {
      require(*step, "Split", "behavior", "Isolated");
      require(*step, "Split", "invert", false);
      require(step->at("pattern"), "a Split pattern", "String", nullptr);
      spec.split_patterns.push_back(step->at("pattern").at("Regex"));
    } else if (type == "Digits") {
      spec.split_patterns.emplace_back(field(*step, "individual_digits") == true ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      require(*step, "ByteLevel", "add_prefix_space", false);
      if (field(*step, "use_regex") != false) spec.split_patterns.emplace_back(kByteLevelPattern);
      has_bytes = true;
    } else {
      refuse("pre-tokenizer", *step);
    }
  }
  if (!has_bytes) throw Error("it has no ByteLevel pre-tokenizer, and only byte-level BPE is supported");
  if (spec.split_patterns.size() > kMaxPatterns) throw Error("it has over {} pre-tokenizers", kMaxPatterns);
}

void read_post_processor(const Tree& stage, TokenizerSpec& spec) {
  for (const Tree* step : steps_of(stage, "processors")) {
    if (field(*step, "type") == "ByteLevel") continue;  // it only moves offsets
    if (field(*step, "type") != "TemplateProcessing") refuse("post-processor", *step);
    std::vector<TokenId> prefix;
    std::vector<TokenId>* side = &prefix;
    for (const Tree& item : step->at("single")) {
      if (item.contains("Sequence")) {
        side = &spec.suffix;
        continue;
      }
      const std::string name = item.at("SpecialToken").at("id");
      for (const Tree& id : step->at("special_tokens").at(name).at("ids")) side->push_back(to_token_id(id));
    }
    spec.prefix.insert(spec.prefix.begin(), prefix.begin(), prefix.end());
  }
}

AddedToken read_added_token(const Tree& id, const Tree& entry) {
  AddedToken token{.id = to_token_id(id),
                   .text = entry.at("content"),
                   .is_special = field(entry, "special") == true,
                   .is_normalized = field(entry, "normalized") == true};
  for (const char* option : {"single_word", "lstrip", "rstrip"}) {
    require(entry, "the added token " + token.text, option, false);
  }
  return token;
}

void read_definition(const Tree& file, TokenizerSpec& spec) {
  read_model(file.at("model"), spec);
  for (const Tree* step : steps_of(field(file, "normalizer"), "normalizers")) {
    if (field(*step, "type") != "NFC") refuse("normalizer", *step);
    spec.uses_nfc = true;
  }
  read_pre_tokenizer(field(file, "pre_tokenizer"), spec);
  read_post_processor(field(file, "post_processor"), spec);
  for (const Tree* step : steps_of(field(file, "decoder"), "decoders")) {
    if (field(*step, "type") != "ByteLevel") refuse("decoder", *step);
  }
  for (const Tree& entry : field(file, "added_tokens")) {
    spec.added_tokens.push_back(read_added_token(entry.at("id"), entry));
  }
}

// The config's tokenizer_class and pretokenize_regex are ignored: Qwen3.5's class has the wrong split rules.
void read_config(const Tree& file, TokenizerSpec& spec) {
  std::set<TokenId> known;
  for (const AddedToken& token : spec.added_tokens) known.insert(token.id);
  for (const auto& [key, entry] : field(file, "added_tokens_decoder").items()) {
    const Tree id = Tree::parse(key, nullptr, /*allow_exceptions=*/false);
    if (known.insert(to_token_id(id.is_number() ? id : Tree(key))).second) {
      spec.added_tokens.push_back(read_added_token(id, entry));
    }
  }
  for (const auto& [key, value] : file.items()) {
    const Tree& text = value.is_object() ? field(value, "content") : value;
    if (key.ends_with("_token") && text.is_string()) spec.named_tokens[key] = text;
  }
}

void read_file(const std::filesystem::path& path, TokenizerSpec& spec,
               void (*read)(const Tree&, TokenizerSpec&)) {
  const auto file = map_model_file(path);
  try {
    Tree root;
    TreeReader reader(root, spec);
    Tree::sax_parse(file->text(), &reader);
    if (!root.is_object()) throw Error("it is not a JSON object");
    read(root, spec);
  } catch (const Error& error) {
    throw Error("cannot use {}: {}", path.string(), error.what());
  } catch (const Tree::exception& error) {
    throw Error("cannot use {}: {}", path.string(), error.what());
  }
}

}  // namespace

TokenizerSpec read_tokenizer_spec(const std::filesystem::path& model) {
  if (is_gguf(model)) return read_gguf_tokenizer_spec(GgufFile(model));
  TokenizerSpec spec;
  read_file(model / "tokenizer.json", spec, read_definition);
  if (const auto config = model / kTokenizerConfigFile; std::filesystem::exists(config)) {
    read_file(config, spec, read_config);
  }
  return spec;
}

}  // namespace qwick
