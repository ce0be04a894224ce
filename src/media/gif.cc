#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "media/picture_file.h"
#include "media/stop.h"

namespace qwick {
namespace {

// Reads a file's first frame.
class GifReader {
 public:
  // Stops before the pixels.
  explicit GifReader(FileBytes bytes) : unread_(bytes) {
    int error = 0;
    file_.reset(DGifOpen(this, take_bytes, &error));
    if (!file_) fail(error);
    GifRecordType record = UNDEFINED_RECORD_TYPE;
    while (record != IMAGE_DESC_RECORD_TYPE) {
      check(DGifGetRecordType(file_.get(), &record));
      if (record == TERMINATE_RECORD_TYPE) throw_corrupt("GIF", "it has no frame");
      if (record == EXTENSION_RECORD_TYPE) read_extension();
    }
    check(DGifGetImageDesc(file_.get()));
  }

  Layout layout() const {
    const GifImageDesc& frame = file_->Image;
    return {.frame = {frame.Width, frame.Height},
            .canvas = {std::max(file_->SWidth, frame.Left + frame.Width),
                       std::max(file_->SHeight, frame.Top + frame.Height)},
            .left = frame.Left,
            .top = frame.Top};
  }

  RowReader decode(const std::stop_token& stop) {
    const size_t width = file_->Image.Width;
    const int height = file_->Image.Height;
    const std::shared_ptr<uint8_t[]> indices = std::make_unique_for_overwrite<uint8_t[]>(width * height);
    const auto read_rows = [&](int first, int step) {
      for (int y = first; y < height; y += step) {
        throw_if_stopped(stop);
        check(DGifGetLine(file_.get(), indices.get() + y * width, static_cast<int>(width)));
      }
    };
    if (file_->Image.Interlace) {
      read_rows(0, 8);
      for (const int step : {8, 4, 2}) read_rows(step / 2, step);
    } else {
      read_rows(0, 1);
    }
    return [indices, width, colours = palette(), next = indices.get()](uint8_t* out) mutable {
      for (size_t x = 0; x < width; ++x) std::memcpy(out + 3 * x, &colours[*next++], 3);
    };
  }

 private:
  struct Close {
    void operator()(GifFileType* file) const { DGifCloseFile(file, nullptr); }
  };

  static int take_bytes(GifFileType* file, GifByteType* out, int wanted) {
    FileBytes& unread = static_cast<GifReader*>(file->UserData)->unread_;
    const size_t count = std::min<size_t>(wanted, unread.size());
    std::copy_n(unread.data(), count, out);
    unread = unread.subspan(count);
    return static_cast<int>(count);
  }

  [[noreturn]] void fail(int error) const {
    const char* cause = unread_.empty() ? "it is cut short" : GifErrorString(error);
    throw_corrupt("GIF", cause != nullptr ? cause : "its header is damaged");
  }

  void check(int result) const {
    if (result == GIF_ERROR) fail(file_->Error);
  }

  void read_extension() {
    int code = 0;
    GifByteType* block = nullptr;  // its length, then its bytes
    check(DGifGetExtension(file_.get(), &code, &block));
    if (GraphicsControlBlock control; code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
                                      DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK) {
      transparent_index_ = control.TransparentColor;
    }
    while (block != nullptr) check(DGifGetExtensionNext(file_.get(), &block));
  }

  // Without a colour table the indices are greys, and those past a table's end are black.
  std::array<GifColorType, 256> palette() const {
    const ColorMapObject* table = file_->Image.ColorMap != nullptr ? file_->Image.ColorMap : file_->SColorMap;
    std::array<GifColorType, 256> colours{};
    for (int index = 0; index < 256; ++index) {
      const auto grey = static_cast<uint8_t>(index);
      if (index == transparent_index_) {
        colours[index] = {kWhite, kWhite, kWhite};
      } else if (table == nullptr) {
        colours[index] = {grey, grey, grey};
      } else if (index < table->ColorCount) {
        colours[index] = table->Colors[index];
      }
    }
    return colours;
  }

  FileBytes unread_;
  std::unique_ptr<GifFileType, Close> file_;
  int transparent_index_ = NO_TRANSPARENT_COLOR;
};

}  // namespace

PictureFile read_gif_header(FileBytes bytes) {
  const Layout layout = GifReader(bytes).layout();
  return {.layout = layout,
          .decoding_bytes = static_cast<size_t>(layout.frame.area()),
          .open = [=](int, const std::stop_token& stop) { return GifReader(bytes).decode(stop); }};
}

}  // namespace qwick
