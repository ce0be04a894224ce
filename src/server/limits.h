#pragma once

// What one client may bring or take. docs/api.md lists these.

#include <chrono>
#include <cstddef>

namespace qwick {

constexpr size_t kMaxHeaderBytes = size_t{64} << 10;
constexpr size_t kMaxBodyBytes = size_t{512} << 20;
constexpr size_t kMaxParsedBytes = size_t{64} << 20;  // of a body, without its files in base64
constexpr size_t kMaxUnreadBytes = size_t{32} << 20;  // of a stream, behind the write in progress
constexpr size_t kMaxJsonDepth = 128;
constexpr size_t kMaxJsonValues = size_t{8} << 20;

// Longer than proxies and clients keep an idle connection, so that it is they who close it.
constexpr std::chrono::seconds kIdleTimeout{620};
constexpr std::chrono::seconds kRequestTimeout{300};  // from a request's first byte to its last
constexpr std::chrono::seconds kStallTimeout{300};    // for a client that reads nothing
// A stream that has been silent this long gets an event at the next tick, so within ten seconds.
constexpr std::chrono::seconds kKeepAliveSilence{8};

constexpr size_t kMaxRequestChoices = 4096;             // prompts times n
constexpr size_t kMaxBatchStopBytes = size_t{4} << 20;  // each prompt of a batch gets its own copy
// Tokens that one request may list: in its prompts for all choices, and again in a reply that is not
// streamed. Each alternative of a log-probability counts as one more.
constexpr size_t kMaxListedTokens = size_t{16} << 20;

}  // namespace qwick
