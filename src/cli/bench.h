#pragma once

#include "cli/model_options.h"

namespace qwick {

struct BenchOptions {
  ModelOptions model;  // its name may be a server's URL
  std::string api_key;
  std::vector<std::string> rows;  // names of workloads or tables; none for the device's table
  std::optional<int> num_runs;    // none for as many as are quick
  bool prints_json = false;
};

// What BenchOptions::rows may hold.
std::vector<std::string> bench_row_names();

// Measures, and prints the figures to stdout.
void bench(const BenchOptions& options);

}  // namespace qwick
