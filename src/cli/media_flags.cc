#include "cli/media_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "server/api_error.h"
#include "server/content_fields.h"

namespace qwick {
namespace {

void check_keys(const Field& object, std::initializer_list<std::string_view> keys) {
  object.for_each_member([&](std::string_view key, const Field& /*value*/) {
    if (std::ranges::find(keys, key) == keys.end())
      throw ApiError::in_field(std::string(key), fmt::format("is not one of {}", fmt::join(keys, ", ")));
  });
}

void add_defaults(const Field& processor_kwargs, const Field& io_kwargs, AttachmentRules& rules) {
  for (const Medium medium : {Medium::kImage, Medium::kVideo}) {
    MediaOptions& defaults = (medium == Medium::kImage ? rules.images : rules.videos).defaults;
    defaults = with_defaults(defaults, read_media_kwargs(processor_kwargs, io_kwargs, medium));
  }
}

}  // namespace

void read_media_counts(const Field& counts, AttachmentRules& rules) {
  check_keys(counts, {"image", "video", "audio"});
  for (const Medium medium : {Medium::kImage, Medium::kVideo}) {
    int& count = (medium == Medium::kImage ? rules.images : rules.videos).max_count;
    // An object's other members are sizes for vLLM to profile its memory with.
    const Field limit = counts[name_of(medium)];
    count =
        (limit.is_object() ? limit["count"] : limit).integer_or(count, 0, std::numeric_limits<int>::max());
  }
}

void read_processor_kwargs(const Field& kwargs, AttachmentRules& rules) {
  check_keys(kwargs, {"min_pixels", "max_pixels", "size", "fps", "num_frames", "do_sample_frames",
                      "images_kwargs", "videos_kwargs"});
  add_defaults(kwargs, Field::parse("{}"), rules);
}

void read_media_io_kwargs(const Field& kwargs, AttachmentRules& rules) {
  check_keys(kwargs, {"video"});
  check_keys(kwargs["video"], {"fps", "num_frames"});
  add_defaults(Field::parse("{}"), kwargs, rules);
}

AttachmentOpener make_opener(AttachmentRules rules, const VisionConfig& config, int max_picture_tokens,
                             int max_length) {
  rules.videos.defaults = with_defaults(rules.videos.defaults, {.fps = config.frames_per_second});
  // Like a picture, a video leaves half of the window to the rest.
  const int64_t half_window = int64_t{max_length} / 2 * kPatchFrames * kTokenSide * kTokenSide;
  return {rules,
          {.token_side = kTokenSide,
           .frames_per_group = kPatchFrames,
           .picture = {config.min_picture_pixels, config.max_picture_pixels},
           .video = {config.min_video_pixels, std::min<int64_t>(config.max_video_pixels, half_window)},
           .max_group_tokens = max_picture_tokens}};
}

}  // namespace qwick
