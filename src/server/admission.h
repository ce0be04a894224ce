#pragma once

// Keeps the queue bounded. What does not fit gets an ApiError of 503, whose code names the limit.

#include <span>

#include "chat/conversation.h"
#include "engine/request.h"
#include "server/limits.h"
#include "server/quota.h"

namespace qwick {

// vLLM's flags, and so the reasons of its metric.
constexpr std::string_view kTooManyRequests = "max_num_queued_reqs";
constexpr std::string_view kTooManyTokens = "max_num_queued_tokens";

struct QueueLimits {
  int64_t num_requests = kDefaultQueuedRequests;  // waiting or running; each choice counts
  int64_t num_tokens = kDefaultQueuedTokens;      // of the prompts that have no output yet
};

// What one request holds.
struct Ticket {
  Quota::Share places;
  Quota::Share tokens;
  Quota::Share bytes;
};

// Any thread may use it.
class Admission {
 public:
  explicit Admission(const QueueLimits& limits) : places_(limits.num_requests), tokens_(limits.num_tokens) {}

  // A request is judged ever more exactly: before its body is read, once that has come, once the files that
  // it names have, and once it is tokenised. No picture has been decoded by then.
  void check_room() const;
  Ticket admit(Quota::Share body_bytes) const;
  static void add_files(const Conversation& conversation, Ticket& ticket);
  void add_prompts(std::span<const Request> requests, Ticket& ticket) const;

  int64_t num_queued_tokens() const { return tokens_.total(); }

 private:
  [[noreturn]] void refuse_for_places() const;
  [[noreturn]] void refuse_for_tokens() const;

  Quota places_;
  Quota tokens_;
};

}  // namespace qwick
