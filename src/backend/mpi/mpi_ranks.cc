#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <limits>
#include <thread>

#include "backend/ranks.h"
#include "base/error.h"

namespace qwick {
namespace {

enum Tag { kMessage, kGathered };

void check(int status) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, text, &length);
  throw Error("the ranks cannot reach each other: {}", text);
}

int count_of(size_t size) {
  if (size > std::numeric_limits<int>::max())
    throw Error("a step is too large for MPI. Lower --max-num-batched-tokens");
  return static_cast<int>(size);
}

// MPI's own waits keep a core busy for ever. This one does so only for longer than the gaps between steps
// last.
template <typename Poll>
void wait_until(const Poll& is_ready) {
  using namespace std::chrono_literals;
  const auto busy_until = std::chrono::steady_clock::now() + 50ms;
  while (!is_ready()) {
    if (std::chrono::steady_clock::now() > busy_until) std::this_thread::sleep_for(1ms);
  }
}

Rank rank_in(MPI_Comm group) {
  Rank rank;
  check(MPI_Comm_rank(group, &rank.index));
  check(MPI_Comm_size(group, &rank.count));
  return rank;
}

// Some columns of several rows.
class RowsType {
 public:
  RowsType(int num_rows, int width, size_t stride) {
    check(MPI_Type_vector(num_rows, width, count_of(stride), MPI_FLOAT, &type));
    check(MPI_Type_commit(&type));
  }
  ~RowsType() { MPI_Type_free(&type); }
  RowsType(const RowsType&) = delete;
  RowsType& operator=(const RowsType&) = delete;

  MPI_Datatype type{};
};

class MpiRanks : public Ranks {
 public:
  MpiRanks() {
    int threading = 0;
    if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading) != MPI_SUCCESS ||
        threading < MPI_THREAD_SERIALIZED)
      throw Error("MPI cannot start with MPI_THREAD_SERIALIZED");
    // So that requests in flight can be told of a failure.
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    rank_ = rank_in(MPI_COMM_WORLD);
    MPI_Comm machine{};
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_.index, MPI_INFO_NULL, &machine));
    rank_on_machine_ = rank_in(machine);
    check(MPI_Comm_free(&machine));
  }

  // A rank that fails leaves without a word, and the launcher then ends the others. If one is gone already,
  // the barrier keeps the rest from ending as if all were well.
  ~MpiRanks() override {
    if (std::uncaught_exceptions() == 0 && MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS) MPI_Finalize();
  }

  Rank rank() const override { return rank_; }
  Rank rank_on_machine() const override { return rank_on_machine_; }

  // A broadcast would need the length to go first.
  void send(std::span<const std::byte> message) override {
    requests_.resize(rank_.count - 1);
    for (int other = 1; other < rank_.count; ++other) {
      check(MPI_Isend(message.data(), count_of(message.size()), MPI_BYTE, other, kMessage, MPI_COMM_WORLD,
                      &requests_[other - 1]));
    }
    check(MPI_Waitall(rank_.count - 1, requests_.data(), MPI_STATUSES_IGNORE));
  }

  std::span<const std::byte> receive() override {
    MPI_Status status{};
    wait_until([&] {
      int has_come = 0;
      check(MPI_Iprobe(0, kMessage, MPI_COMM_WORLD, &has_come, &status));
      return has_come != 0;
    });
    int size = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &size));
    message_.resize(std::max<size_t>(message_.size(), size));
    check(MPI_Recv(message_.data(), size, MPI_BYTE, 0, kMessage, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    return std::span(message_).first(size);
  }

  void sum(std::span<float> values) override {
    check(MPI_Allreduce(MPI_IN_PLACE, values.data(), count_of(values.size()), MPI_FLOAT, MPI_SUM,
                        MPI_COMM_WORLD));
  }

  void gather(RowPart own, int num_rows, int vocab_size, RowPart all) override {
    const RowsType sent(num_rows, rank_.tokens(vocab_size).count, own.stride);
    requests_.resize(rank_.leads() ? 1 + rank_.count : 1);
    for (int other = 0; rank_.leads() && other < rank_.count; ++other) {
      const Range tokens = Rank{other, rank_.count}.tokens(vocab_size);
      const RowsType part(num_rows, tokens.count, all.stride);
      check(MPI_Irecv(all.values + tokens.first, 1, part.type, other, kGathered, MPI_COMM_WORLD,
                      &requests_[1 + other]));
    }
    check(MPI_Isend(own.values, 1, sent.type, 0, kGathered, MPI_COMM_WORLD, requests_.data()));
    check(MPI_Waitall(count_of(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE));
  }

 private:
  void exchange_bytes(std::span<const std::byte> own, std::span<std::byte> all) override {
    MPI_Request request{};
    const int size = count_of(own.size());
    check(MPI_Iallgather(own.data(), size, MPI_BYTE, all.data(), size, MPI_BYTE, MPI_COMM_WORLD, &request));
    wait_until([&] {
      int is_done = 0;
      check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE));
      return is_done != 0;
    });
  }

  Rank rank_;
  Rank rank_on_machine_;
  std::vector<MPI_Request> requests_;
  std::vector<std::byte> message_;
};

}  // namespace
}  // namespace qwick

extern "C" [[gnu::visibility("default")]] qwick::Ranks* qwick_open_mpi() { return new qwick::MpiRanks(); }
