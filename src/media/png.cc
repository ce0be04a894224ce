#include <png.h>

#include <cstring>
#include <vector>

#include "media/picture_file.h"
#include "media/stop.h"

namespace qwick {
namespace {

constexpr size_t kSignatureBytes = 8;
constexpr size_t kChunkFrameBytes = 12;  // the length, the type and the checksum

// libpng expects its error handler not to return, and an exception leaves it as its own longjmp would.
struct PngHandles {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* cause) { throw_corrupt("PNG", cause); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);

  ~PngHandles() { png_destroy_read_struct(&png, &info, nullptr); }
};

class PngReader {
 public:
  PngReader(FileBytes bytes, PixelSize size, const std::stop_token& stop) : unread_(bytes), size_(size) {
    png_structp png = handles_.png;
    if (handles_.info == nullptr) throw std::bad_alloc();
    png_set_read_fn(png, this, [](png_structp png, png_bytep out, size_t count) {
      FileBytes& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
      if (count > unread.size()) throw_corrupt("PNG", "it is cut short");
      std::memcpy(out, unread.data(), count);
      unread = unread.subspan(count);
    });
    // Of the optional chunks only tRNS is read, so no text or profile is ever inflated.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_chunk_malloc_max(png, 0);  // or a large one would be refused, though it is passed over
    png_read_info(png, handles_.info);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    const int num_passes = png_set_interlace_handling(png);
    png_read_update_info(png, handles_.info);
    has_alpha_ = png_get_channels(png, handles_.info) == 4;
    row_bytes_ = png_get_rowbytes(png, handles_.info);
    is_interlaced_ = num_passes > 1;
    rows_ = std::make_unique_for_overwrite<uint8_t[]>(row_bytes_ * (is_interlaced_ ? size.height : 1));
    for (int step = 0; is_interlaced_ && step < num_passes * size.height; ++step) {
      throw_if_stopped(stop);
      png_read_row(png, &rows_[step % size.height * row_bytes_], nullptr);
    }
  }

  void read_row(uint8_t* out) {
    uint8_t* row = &rows_[is_interlaced_ ? next_row_++ * row_bytes_ : 0];
    if (!is_interlaced_) png_read_row(handles_.png, row, nullptr);
    if (has_alpha_) {
      lay_over_white(row, size_.width, out);
    } else {
      std::memcpy(out, row, size_.row_bytes());
    }
  }

 private:
  PngHandles handles_;
  FileBytes unread_;
  PixelSize size_;
  bool has_alpha_ = false;
  bool is_interlaced_ = false;
  size_t row_bytes_ = 0;
  std::unique_ptr<uint8_t[]> rows_;  // all of them if interlaced, else one
  size_t next_row_ = 0;
};

// Its eXIf chunk may follow the pixels, where libpng would find it too late.
Orientation find_orientation(FileBytes chunks) {
  while (chunks.size() >= kChunkFrameBytes) {
    const size_t length = png_get_uint_32(chunks.data());
    const std::string_view type = as_text(chunks.subspan(4, 4));
    if (type == "IEND" || length > chunks.size() - kChunkFrameBytes) break;
    if (type == "eXIf") return exif_orientation(chunks.subspan(8, length));
    chunks = chunks.subspan(kChunkFrameBytes + length);
  }
  return {};
}

}  // namespace

PictureFile read_png_header(FileBytes bytes) {
  constexpr size_t kHeaderBytes = 13;
  if (bytes.size() < kSignatureBytes + kChunkFrameBytes + kHeaderBytes ||
      as_text(bytes.subspan(kSignatureBytes + 4, 4)) != "IHDR") {
    throw_corrupt("PNG", "it has no header");
  }
  const uint8_t* header = &bytes[kSignatureBytes + 8];
  const int64_t width = png_get_uint_32(header);
  const int64_t height = png_get_uint_32(header + 4);
  check_picture_size(width, height);
  const PixelSize size{static_cast<int>(width), static_cast<int>(height)};
  const bool is_interlaced = header[kHeaderBytes - 1] != PNG_INTERLACE_NONE;
  return {.layout = {.frame = size, .orientation = find_orientation(bytes.subspan(kSignatureBytes))},
          .decoding_bytes = is_interlaced ? size_t{4} * size.area() : 0,
          .open = [=](int, const std::stop_token& stop) -> RowReader {
            return std::bind_front(&PngReader::read_row, std::make_shared<PngReader>(bytes, size, stop));
          }};
}

}  // namespace qwick
