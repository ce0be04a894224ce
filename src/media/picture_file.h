#pragma once

// The picture formats. All that is here throws InvalidRequest for a bad file.

#include <memory>
#include <span>
#include <stop_token>
#include <string_view>

#include "media/layout.h"
#include "media/resizer.h"

namespace qwick {

using FileBytes = std::span<const uint8_t>;

// A file whose header has been read. Its bytes must outlive it.
struct PictureFile {
  Layout layout;
  size_t decoding_bytes = 0;  // what a reader holds, beyond a few rows
  // The time to pass over a row, as a share of that to read and resize it. At 1, reading starts only at row
  // 0.
  double skip_cost = 1;
  // Threads may each have a reader. Transparent pixels come laid over white.
  std::function<RowReader(int first_row, const std::stop_token& stop)> open;
};

// Tells the format from the content, and holds the picture to the limits on its size.
PictureFile read_picture_header(FileBytes bytes);

// For the formats' own use.

PictureFile read_gif_header(FileBytes bytes);
PictureFile read_jpeg_header(FileBytes bytes);
PictureFile read_png_header(FileBytes bytes);
PictureFile read_webp_header(FileBytes bytes);

[[noreturn]] void throw_corrupt(std::string_view format, std::string_view cause);
void check_picture_size(int64_t width, int64_t height);
Orientation exif_orientation(FileBytes exif);
void lay_over_white(const uint8_t* rgba, int num_pixels, uint8_t* rgb);

inline std::string_view as_text(FileBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace qwick
