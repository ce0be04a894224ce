#include <nccl.h>

#include "backend/cuda/collectives.h"
#include "base/error.h"

namespace qwick::cuda {
namespace {

void check(ncclResult_t status) {
  if (status != ncclSuccess) {
    throw Error("the cards cannot reach each other: {}. {}", ncclGetErrorString(status),
                ncclGetLastError(nullptr));
  }
}

class NcclCollectives : public Collectives {
 public:
  NcclCollectives(Ranks& ranks, cudaStream_t stream) : rank_(ranks.rank()), stream_(stream) {
    ncclUniqueId id{};
    if (rank_.leads()) check(ncclGetUniqueId(&id));
    check(ncclCommInitRank(&group_, rank_.count, ranks.exchange(id).front(), rank_.index));
  }

  void average(std::span<float> values) override {
    check(ncclAllReduce(values.data(), values.data(), values.size(), ncclFloat, ncclAvg, group_, stream_));
  }

  void gather(std::span<const float> own, float* all) override {
    check(ncclGroupStart());
    check(ncclSend(own.data(), own.size(), ncclFloat, 0, group_, stream_));
    for (int other = 0; rank_.leads() && other < rank_.count; ++other)
      check(ncclRecv(all + other * own.size(), own.size(), ncclFloat, other, group_, stream_));
    check(ncclGroupEnd());
  }

  void broadcast(std::span<std::byte> bytes) override {
    check(ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), ncclUint8, 0, group_, stream_));
  }

 private:
  Rank rank_;
  cudaStream_t stream_;
  // It lasts as long as the process: destroying or aborting it can wait for ever, on a graph or on a rank.
  ncclComm_t group_ = nullptr;
};

}  // namespace
}  // namespace qwick::cuda

extern "C" [[gnu::visibility("default")]] qwick::cuda::Collectives* qwick_open_nccl(qwick::Ranks& ranks,
                                                                                    cudaStream_t stream) {
  return new qwick::cuda::NcclCollectives(ranks, stream);
}
