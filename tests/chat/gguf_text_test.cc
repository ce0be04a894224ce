#include <gtest/gtest.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "base/error.h"
#include "base/mapped_file.h"
#include "chat/chat_template.h"
#include "chat/generation_defaults.h"

namespace qwick {
namespace {

TEST(GgufText, MutatedTokenizersAndTemplatesAreRefusedOrUsable) {
  const MappedFile sound("tiny-model/gguf/tiny-IQ2_M.gguf");
  const std::string_view header = sound.text().substr(0, sound.text().find("output.weight"));
  const auto path = std::filesystem::temp_directory_path() / fmt::format("qwick-{}.gguf", getpid());
  std::ofstream file(path, std::ios::binary);
  file << sound.text();
  spdlog::set_level(spdlog::level::err);
  std::mt19937 random(5);
  constexpr int kRounds = 300;
  int num_accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::string mutated(header);
    // Every other round is aimed at the few keys between the merges and the template.
    const size_t first = round % 2 == 0 ? 0 : header.find("tokenizer.ggml.eos_token_id");
    char& byte = mutated[first + random() % (round % 2 == 0 ? header.size() : 400)];
    byte = static_cast<char>(byte ^ 1 << random() % 8);
    file.seekp(0) << mutated << std::flush;
    try {
      read_sampling_defaults(path);
      const Tokenizer tokenizer = Tokenizer::load(path);
      if (const std::optional<ChatTemplate> chat = ChatTemplate::load(path, tokenizer)) {
        EXPECT_FALSE(chat->render({.messages = {{.text = "Hello"}}}).tokens.empty());
      }
      ++num_accepted;
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find(path.string()), std::string_view::npos) << error.what();
    }
  }
  spdlog::set_level(spdlog::level::info);
  std::filesystem::remove(path);
  EXPECT_GT(num_accepted, kRounds / 10);
  EXPECT_LT(num_accepted, kRounds * 9 / 10);
}

}  // namespace
}  // namespace qwick
