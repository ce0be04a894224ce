#include "backend/cuda/graphs.h"

#include <algorithm>

namespace qwick::cuda {
namespace {

// Larger steps take so long that launching their kernels one by one costs nothing.
constexpr int kRowCounts[] = {1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512};

}  // namespace

Graphs::Graphs(const Gpu& gpu, int max_rows, const std::function<void(int)>& launch_for) : gpu_(gpu) {
  for (const int wanted_rows : kRowCounts) {
    const int rows = std::min(wanted_rows, max_rows);
    check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeRelaxed), "recording a graph");
    launch_for(rows);
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(gpu.stream, &graph), "recording a graph");
    cudaGraphExec_t executable = nullptr;
    const cudaError_t status = cudaGraphInstantiate(&executable, graph);
    cudaGraphDestroy(graph);
    check(status, "recording a graph");
    by_rows_[rows].reset(executable);
    check(cudaGraphUpload(executable, gpu.stream), "recording a graph");
    if (rows == max_rows) break;
  }
}

bool Graphs::launch(int num_rows) const {
  const auto graph = by_rows_.lower_bound(num_rows);
  if (graph == by_rows_.end()) return false;
  check(cudaGraphLaunch(graph->second.get(), gpu_.stream), "launching a graph");
  return true;
}

}  // namespace qwick::cuda
