#pragma once

// What one client may bring or take. docs/limits.md lists these.

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace qwick {

constexpr size_t kMaxHeaderBytes = size_t{64} << 10;
constexpr size_t kMaxBodyBytes = size_t{512} << 20;
constexpr size_t kMaxParsedBytes = size_t{64} << 20;  // of a body, without its files in base64
constexpr size_t kMaxUnreadBytes = size_t{32} << 20;  // of a stream, behind the write in progress
constexpr size_t kMaxJsonDepth = 128;
constexpr size_t kMaxJsonValues = size_t{8} << 20;
constexpr size_t kMaxMessages = size_t{1} << 18;  // a window of a million tokens holds fewer
constexpr size_t kMaxTools = 4096;

// Of all clients together.
constexpr int64_t kDefaultQueuedRequests = 4096;
constexpr int64_t kDefaultQueuedTokens = int64_t{32} << 20;  // 128 of Qwen3.5's whole windows
constexpr size_t kMaxConnections = 16384;
constexpr int64_t kMaxHeldBytes = int64_t{4} << 30;  // of the bodies and files of open requests
constexpr int64_t kAssuredBodyBytes = 64 << 10;      // a body has this much even when those are taken

// Longer than proxies and clients keep an idle connection, so that it is they who close it.
constexpr std::chrono::seconds kIdleTimeout{620};
constexpr std::chrono::seconds kRequestTimeout{300};  // from a request's first byte to its last
constexpr std::chrono::seconds kStallTimeout{300};    // for a client that reads nothing
// A stream that has been silent this long gets an event at the next tick, so within ten seconds.
constexpr std::chrono::seconds kKeepAliveSilence{8};

constexpr int kRetryAfterSeconds = 2;
constexpr int kUnhealthySeconds = 30;
constexpr int kDefaultWatchdogSeconds = 300;
constexpr int kDefaultDrainSeconds = 25;  // Kubernetes kills after 30

constexpr size_t kMaxRequestChoices = 4096;             // prompts times n
constexpr size_t kMaxBatchStopBytes = size_t{4} << 20;  // each prompt of a batch gets its own copy
// Tokens that one request may list: in its prompts for all choices, and again in a reply that is not
// streamed. Each alternative of a log-probability counts as one more.
constexpr size_t kMaxListedTokens = size_t{16} << 20;

}  // namespace qwick
