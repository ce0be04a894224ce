// Opens and decodes media for the Python tests. Each line of input is a request in JSON. Each answer is a
// line of JSON, followed by the pixels that it announces.

#include <fmt/format.h>
#include <hwy/targets.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "media/media.h"

namespace qwick {
namespace {

template <typename Value>
void take(const Json& request, const char* key, Value& value) {
  if (request.contains(key)) value = request[key].get<Value>();
}

template <typename Value>
void take(const Json& request, const char* key, std::optional<Value>& value) {
  if (request.contains(key)) value = request[key].get<Value>();
}

void take(const Json& request, const char* key, std::chrono::milliseconds& time) {
  time = std::chrono::milliseconds(request.value(key, time.count()));
}

MediaLoader make_loader(const Json& request) {
  MediaAccess access{.allowed_folder = request.value("folder", "")};
  take(request, "domains", access.allowed_domains);
  take(request, "silence_ms", access.timeouts.silence);
  take(request, "download_ms", access.timeouts.picture_download);
  take(request, "ffmpeg_ms", access.timeouts.ffmpeg);
  MediaSizes sizes;
  take(request, "token_side", sizes.token_side);
  take(request, "max_tokens", sizes.max_group_tokens);
  return {access, sizes, request.value("threads", 1)};
}

Media open_media(const Json& request, MediaRequest& shared) {
  MediaOptions options;
  take(request, "min_pixels", options.min_pixels);
  take(request, "max_pixels", options.max_pixels);
  take(request, "fps", options.fps);
  take(request, "num_frames", options.num_frames);
  const MediaLoader loader = make_loader(request);
  const auto references = request["references"].get<std::vector<std::string>>();
  if (request["kind"] == "picture") return loader.open_picture(references[0], options, shared);
  if (request["kind"] == "video") return loader.open_video(references[0], options, shared);
  return loader.open_frames(std::vector<std::string_view>(references.begin(), references.end()), options,
                            shared);
}

Json answer(const Json& request, std::vector<uint8_t>& pixels) {
  // Lower bits stand for better instruction sets.
  const std::string best_set = request.value("instruction_set", "");
  hwy::DisableTargets(best_set == "avx2" ? HWY_AVX2 - 1 : best_set == "sse2" ? HWY_SSE2 - 1 : 0);
  std::stop_source stopper;
  std::jthread timer;
  if (request.contains("stop_after_ms")) {
    timer = std::jthread([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(request["stop_after_ms"].get<int>()));
      stopper.request_stop();
    });
  }
  MediaRequest shared{.stop = stopper.get_token(),
                      .picture_bytes = request.value("earlier_bytes", size_t{0})};
  const Media media = open_media(request, shared);
  if (request.value("decodes", true)) {
    pixels.resize(media.num_frames * media.frame_bytes());
    media.decode(pixels, shared.stop);
  }
  return {{"width", media.width},
          {"height", media.height},
          {"rows", media.rows},
          {"columns", media.columns},
          {"num_frames", media.num_frames},
          {"timestamps", media.timestamps},
          {"digest", fmt::format("{:02x}", fmt::join(media.digest, ""))},
          {"num_bytes", pixels.size()}};
}

}  // namespace
}  // namespace qwick

int main() try {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<uint8_t> pixels;
    try {
      std::cout << qwick::answer(qwick::Json::parse(line), pixels) << '\n';
      std::cout.write(reinterpret_cast<const char*>(pixels.data()),
                      static_cast<std::streamsize>(pixels.size()));
    } catch (const qwick::InvalidRequest& failure) {
      std::cout << qwick::Json{{"refusal", failure.what()}} << '\n';
    } catch (const qwick::Error& failure) {
      std::cout << qwick::Json{{"error", failure.what()}} << '\n';
    }
    std::cout.flush();
  }
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
