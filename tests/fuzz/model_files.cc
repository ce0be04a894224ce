#include <bit>
#include <charconv>

#include "chat/chat_template.h"
#include "chat/generation_defaults.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/model_file.h"
#include "tests/fuzz/harness.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace qwick::fuzz {
namespace {

constexpr size_t kMostDataBytes = size_t{16} << 20;

// A view that reaches past its file faults in its last rows.
void read_last_rows(const StoredMatrix& matrix) {
  for (const StoredRows& part : matrix.parts) {
    const int count = std::min(part.rows, part.format == WeightFormat::kFp8Block ? kFp8Block : 1);
    require(std::ssize(part.slice(part.rows - count, count).decode()) == int64_t{count} * part.columns,
            "rows decode to their size");
  }
}

void read_last_rows(const FeedForwardTensors& network) {
  for (const StoredMatrix* matrix : {&network.gate, &network.up, &network.down}) read_last_rows(*matrix);
}

void read_model(const std::filesystem::path& path) {
  const Checkpoint checkpoint(path);
  const ModelTensors& tensors = checkpoint.tensors();
  require(tensors.layers.size() == checkpoint.config().layers.size(), "every layer has tensors");
  require(tensors.embedding.rows() == checkpoint.config().vocab_size, "every token has a row");
  read_last_rows(tensors.head_or_embedding());
  for (const LayerTensors& layer : tensors.layers) {
    std::visit([](const auto& mixer) { read_last_rows(mixer.input), read_last_rows(mixer.output); },
               layer.mixer);
    const auto* experts = std::get_if<ExpertTensors>(&layer.feed_forward);
    read_last_rows(experts != nullptr ? experts->routed : std::get<FeedForwardTensors>(layer.feed_forward));
  }
}

void use_tokenizer(const std::filesystem::path& model, std::string_view text) {
  const Tokenizer tokenizer = Tokenizer::load(model);
  const std::vector<TokenId> tokens = tokenizer.encode(text, true);
  Detokenizer detokenizer(tokenizer, false);
  std::string streamed;
  for (const TokenId token : tokens) {
    require(token >= 0 && token < tokenizer.size(), "ids are in the vocabulary");
    streamed += detokenizer.push(token);
  }
  streamed += detokenizer.finish();
  require(streamed == tokenizer.decode(tokens), "a stream gives the whole text");
  require(find_invalid_utf8(streamed) == std::string::npos, "decoded text is UTF-8");
  if (const auto chat = ChatTemplate::load(model, tokenizer))
    chat->render({.messages = {{.text = std::string(text)}}});
}

}  // namespace

// config.json, the number of bytes after the header, the header, and perhaps an index. With no number, the
// header's part is the whole file.
void safetensors(std::string_view input) {
  const Folder folder;
  folder.write(kConfigFile, take_part(input));
  const std::string_view number = take_part(input);
  size_t data_bytes = 0;
  std::from_chars(number.begin(), number.end(), data_bytes);
  std::string file(take_part(input));
  if (!number.empty()) file.insert(0, std::bit_cast<std::array<char, 8>>(uint64_t{file.size()}).data(), 8);
  folder.write(input.empty() ? kWeightsFile : "a.safetensors", file, data_bytes % kMostDataBytes);
  if (!input.empty()) folder.write(kShardIndexFile, input);
  read_model(folder.path);
}

// The header of a file.
void gguf(std::string_view input) {
  const Folder folder;
  const auto path = folder.write("model.gguf", input, kMostDataBytes);
  read_sampling_defaults(path);
  use_tokenizer(path, "ab abb<|im_end|>");
  read_model(path);
}

// tokenizer.json, tokenizer_config.json and a text.
void tokenizer(std::string_view input) {
  const Folder folder;
  folder.write("tokenizer.json", take_part(input));
  if (const auto config = take_part(input); !config.empty()) folder.write(kTokenizerConfigFile, config);
  use_tokenizer(folder.path, input);
}

}  // namespace qwick::fuzz
