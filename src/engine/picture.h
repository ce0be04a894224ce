#pragma once

// A picture on its way from a request to its embeddings. A pair of a video's frames counts as one.

#include <atomic>
#include <list>

#include "checkpoint/vision_config.h"
#include "engine/request.h"

namespace qwick {

// What the choices of a request with pictures share.
struct PicturedPrompt {
  // The prompt as the prefix cache sees it: a picture's tokens are negative, and stand for its content.
  std::vector<TokenId> keys;
  // What RoPE adds to the position of the text before each picture and, last, of all that follows.
  std::vector<int32_t> text_shifts;
  int num_encoded = 0;
};

using PictureName = std::tuple<std::array<uint8_t, 32>, int, int>;  // the digest, rows and columns

inline PictureName name_of(const MediaSpan& span) { return {span.digest, span.rows, span.columns}; }

struct Picture {
  enum State { kDecoding, kFailed, kDecoded, kReady };

  // Leaves kDecoding. Until then only its thread may touch the members that follow `state`.
  void decode();

  MediaSpan span;
  int width = 0;                           // of a token's embedding
  std::shared_ptr<PicturedPrompt> source;  // whose span it is, until it is ready
  std::stop_source stop;                   // requested once nobody wants it
  int num_holders = 0;
  std::list<std::shared_ptr<Picture>>::iterator place;  // in one of the store's lists

  std::atomic<State> state = kDecoding;
  Finish failure = Finish::kNone;
  std::string detail;
  MediaPixels pixels;                // until it is ready
  std::vector<uint16_t> embeddings;  // [tokens, width] in BF16
};

// Has Picture::decode called, now or later, on any thread.
using DecodePicture = std::function<void(std::shared_ptr<Picture>)>;

constexpr size_t frame_bytes(int num_tokens) { return size_t{3} * kTokenSide * kTokenSide * num_tokens; }

// The most that a picture takes of the host, which is before it is ready.
constexpr size_t unready_bytes(int num_tokens, int width) {
  return kPatchFrames * frame_bytes(num_tokens) + sizeof(uint16_t) * width * num_tokens;
}

}  // namespace qwick
