#include "media/picture_file.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "base/error.h"
#include "media/media_limits.h"

namespace qwick {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view bytes;
  std::string_view name;
  PictureFile (*read_header)(FileBytes) = nullptr;  // none for what is only named in the refusal
};

constexpr Signature kSignatures[] = {
    {0, "\xff\xd8\xff", "JPEG", read_jpeg_header},
    {0, "\x89PNG", "PNG", read_png_header},
    {0, "GIF8", "GIF", read_gif_header},
    {8, "WEBP", "WebP", read_webp_header},
    {4, "ftypavi", "AVIF"},
    {4, "ftyphei", "HEIC"},
    {4, "ftypmif1", "HEIF"},
    {4, "ftyp", "a video"},
    {0, "\x1a\x45\xdf\xa3", "a video"},
    {0, "II*\0"sv, "TIFF"},
    {0, "MM\0*"sv, "TIFF"},
    {0, "BM", "BMP"},
    {0, "%PDF", "PDF"},
    {0, "<svg", "SVG"},
    {0, "<", "HTML or XML"},
};

}  // namespace

PictureFile read_picture_header(FileBytes bytes) {
  const auto* found = std::ranges::find_if(kSignatures, [&](const Signature& signature) {
    return as_text(bytes).substr(std::min(signature.offset, bytes.size())).starts_with(signature.bytes);
  });
  const bool is_known = found != std::end(kSignatures);
  if (!is_known || found->read_header == nullptr) {
    throw InvalidRequest("the picture is {}, but must be PNG, JPEG, WebP or GIF",
                         is_known ? found->name : "of an unknown format");
  }
  PictureFile file = found->read_header(bytes);
  check_picture_size(file.layout.canvas.width, file.layout.canvas.height);
  check_picture_size(file.layout.frame.width, file.layout.frame.height);
  return file;
}

void throw_corrupt(std::string_view format, std::string_view cause) {
  throw InvalidRequest("the {} picture is corrupt or cannot be decoded: {}", format, cause);
}

void check_picture_size(int64_t width, int64_t height) {
  if (width < 1 || height < 1) throw InvalidRequest("the picture is {} x {}, and so empty", width, height);
  if (std::max(width, height) > kMaxPictureSide || width * height > kMaxPicturePixels) {
    throw InvalidRequest("the picture is {} x {} pixels, over the limit of {} a side and {} million in all",
                         width, height, kMaxPictureSide, kMaxPicturePixels / 1'000'000);
  }
}

Orientation exif_orientation(FileBytes exif) {
  constexpr Orientation kByTag[] = {{},
                                    {},
                                    {.flips_x = true},
                                    {.flips_x = true, .flips_y = true},
                                    {.flips_y = true},
                                    {.transposes = true},
                                    {.flips_y = true, .transposes = true},
                                    {.flips_x = true, .flips_y = true, .transposes = true},
                                    {.flips_x = true, .transposes = true}};
  // libexif wants the prefix that JPEG has, and reads no more than fits one of its segments.
  constexpr std::string_view kPrefix = "Exif\0\0"sv;
  std::string block(as_text(exif).substr(0, 1 << 16));
  if (!block.starts_with(kPrefix)) block.insert(0, kPrefix);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<const uint8_t*>(block.data()), block.size()), exif_data_unref);
  const ExifEntry* entry =
      data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < sizeof(ExifShort)) return {};
  const ExifShort tag = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return tag < std::size(kByTag) ? kByTag[tag] : Orientation{};
}

void lay_over_white(const uint8_t* rgba, int num_pixels, uint8_t* rgb) {
  for (int i = 0; i < num_pixels; ++i, rgba += 4, rgb += 3) {
    const unsigned alpha = rgba[3];
    if (alpha == 255) {
      std::memcpy(rgb, rgba, 3);
      continue;
    }
    for (int channel = 0; channel < 3; ++channel) {
      rgb[channel] = (rgba[channel] * alpha + kWhite * (255 - alpha) + 127) / 255;
    }
  }
}

}  // namespace qwick
