#pragma once

#include <functional>
#include <map>

#include "backend/cuda/gpu.h"

namespace qwick::cuda {

// The same operations as CUDA graphs, one for each of a few row counts.
class Graphs {
 public:
  // launch_for(rows) queues the operations for a step of up to so many rows.
  Graphs(const Gpu& gpu, int max_rows, const std::function<void(int)>& launch_for);

  // Launches the smallest graph that has so many rows, if there is one.
  bool launch(int num_rows) const;

 private:
  struct ExecutableFree {
    void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
  };

  const Gpu& gpu_;
  std::map<int, std::unique_ptr<CUgraphExec_st, ExecutableFree>> by_rows_;
};

}  // namespace qwick::cuda
