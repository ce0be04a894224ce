#pragma once

// One harness for each parser that we wrote. It returns if its input is accepted, and throws the parser's own
// error if it is refused. Any other end is a fault. seeds.py writes inputs of each one's form.

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace qwick::fuzz {

void safetensors(std::string_view input);
void gguf(std::string_view input);
void jinja(std::string_view input);
void tokenizer(std::string_view input);
void tool_calls(std::string_view input);
void requests(std::string_view input);

inline void require(bool holds, std::string_view rule) {
  if (holds) return;
  fmt::print(stderr, "broken: {}\n", rule);
  std::abort();
}

// An input of several parts has this line between them.
constexpr std::string_view kSeparator = "\n~~\n";

inline std::string_view take_part(std::string_view& rest) {
  const std::string_view part = rest.substr(0, rest.find(kSeparator));
  rest.remove_prefix(std::min(rest.size(), part.size() + kSeparator.size()));
  return part;
}

// For the files of one input.
class Folder {
 public:
  Folder() { std::filesystem::create_directories(path); }
  ~Folder() { std::filesystem::remove_all(path); }

  // Zeros follow the bytes, and take no room.
  std::filesystem::path write(std::string_view name, std::string_view bytes, size_t num_zeros = 0) const {
    std::ofstream(path / name, std::ios::binary) << bytes;
    std::filesystem::resize_file(path / name, bytes.size() + num_zeros);
    return path / name;
  }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / fmt::format("qwick-fuzz-{}", getpid());
};

}  // namespace qwick::fuzz
