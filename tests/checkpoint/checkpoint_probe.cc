// Prints what src/checkpoint makes of a model, for the Python tests.
//   checkpoint_probe find NAME [no-weights] [no-tokenizer] [no-tower] [3-MB-of-memory] [from-disk]
//       the model's path
//   checkpoint_probe rope FOLDER
//       RoPE's frequencies and scale, in hexadecimal
// It exits with 1 for an Error and 2 for HubUnavailable.

#include <algorithm>
#include <string>
#include <vector>

#include "checkpoint/config_file.h"
#include "checkpoint/find_model.h"

int main(int count, char** values) try {
  const std::vector<std::string> arguments(values + 1, values + count);
  const auto lacks = [&](const char* word) { return std::ranges::count(arguments, word) == 0; };
  if (arguments.at(0) == "find") {
    fmt::print("{}\n", qwick::find_model(arguments.at(1),
                                         {.weights = lacks("no-weights"),
                                          .tokenizer = lacks("no-tokenizer"),
                                          .tower = lacks("no-tower"),
                                          .memory_bytes = lacks("3-MB-of-memory") ? SIZE_MAX : 3'000'000,
                                          .can_run_from_disk = !lacks("from-disk")})
                           .string());
  } else {
    const qwick::ConfigFile config = qwick::read_config(arguments.at(1));
    for (const float frequency : config.model.rope_frequencies) fmt::print("{:a}\n", frequency);
    fmt::print("{:a}\n", config.model.rope_scale);
  }
  return 0;
} catch (const qwick::Error& failure) {
  fmt::print(stderr, "{}\n", failure.what());
  return dynamic_cast<const qwick::HubUnavailable*>(&failure) != nullptr ? 2 : 1;
}
