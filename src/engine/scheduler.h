#pragma once

#include <deque>
#include <memory>
#include <span>

#include "backend/backend.h"
#include "cache/cache_space.h"
#include "engine/reply.h"

namespace qwick {

// Decides what each step computes, and hands the results to the replies. It calls no back end.
//
// Sequences start in the order of their arrival, once there is a slot and pages for their whole prompt. When
// a reply needs a page and there is none, the youngest sequence gives up its own and is computed again later.
class Scheduler {
 public:
  // The pages must hold one sequence of limits.max_length, and each slot must have a row and a logit row.
  Scheduler(const StepLimits& limits, int num_pages);
  ~Scheduler();

  // Ids must rise.
  void add(RequestId id, const std::shared_ptr<const Job>& job);
  void cancel(RequestId id, std::optional<int> choice = {});
  void fail_all(const std::string& message);

  // Plans a step to follow those in flight, of which there may be one. Returns null if there is nothing to do
  // before that one finishes. The plan lasts until the next call.
  const StepPlan* plan_step();
  // Takes the results of the oldest step in flight.
  void finish_step(std::span<const TokenResult> results);

  int num_steps_in_flight() const { return static_cast<int>(steps_.size()); }
  bool is_idle() const { return running_.empty() && waiting_.empty(); }
  const CacheSpace& space() const { return space_; }

 private:
  struct Sequence;
  struct StepInFlight {
    std::vector<Sequence*> sequences;
    std::vector<Sequence*> logit_rows;
  };

  bool reserve_pages();
  void preempt_youngest();
  void admit();
  void share_rows();
  void plan_rows(Sequence& sequence, StepInFlight& step);
  void plan_sample(Sequence& sequence, StepInFlight& step);
  void release_ended();

  StepLimits limits_;
  CacheSpace space_;
  // Both are in the order of arrival, and all that run are older than all that wait.
  std::vector<std::unique_ptr<Sequence>> running_;
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::deque<StepInFlight> steps_;
  StepPlan plan_;
};

}  // namespace qwick
