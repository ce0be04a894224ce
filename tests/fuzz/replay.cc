// Runs a harness on files, with no fuzzer: fuzz_replay HARNESS FILE... Prints a line for each, which is
// "accepted" or the refusal.

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "base/mapped_file.h"
#include "tests/fuzz/harness.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is what a fault should do
  using namespace qwick::fuzz;
  const std::map<std::string_view, void (*)(std::string_view)> harnesses = {
      {"safetensors", safetensors}, {"gguf", gguf},        {"jinja", jinja}, {"tokenizer", tokenizer},
      {"tool_calls", tool_calls},   {"requests", requests}};
  spdlog::set_level(spdlog::level::off);
  for (int i = 2; i < argc; ++i) {
    std::string verdict = "accepted";
    try {
      harnesses.at(argv[1])(qwick::MappedFile(argv[i]).text());
    } catch (const qwick::Error& error) {
      verdict = error.what();
    }
    std::ranges::replace(verdict, '\n', ' ');
    fmt::print("{}\n", verdict);
  }
}
