// clang-format off
#include <cstdio>  // which jpeglib.h needs
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/numbers.h"
#include "media/media_limits.h"
#include "media/picture_file.h"
#include "media/stop.h"

namespace qwick {
namespace {

constexpr uint8_t kMarker = 0xff;
constexpr int kNumRestartCodes = 8;

// Where a reader begins: at the top, or after a restart marker, where all that the decoder carries is reset.
// There it sees a file that is shorter by the rows above.
struct Entry {
  std::vector<FileBytes> pieces;  // which make up that file
  int row = 0;
  int num_restarts = 0;         // that come before it
  std::vector<uint8_t> height;  // one of the pieces
};

// libjpeg expects its error handler not to return, and an exception leaves it as a longjmp would.
struct Decompressor : jpeg_decompress_struct {
  Decompressor() : jpeg_decompress_struct() {}
  ~Decompressor() { jpeg_destroy_decompress(this); }
};

class JpegReader {
 public:
  // Reads the header.
  JpegReader(Entry entry, std::stop_token stop) : entry_(std::move(entry)), stop_(std::move(stop)) {
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = fail;
    errors_.emit_message = judge_warning;
    jpeg_create_decompress(&info_);
    info_.client_data = this;
    info_.src = &source_;
    info_.progress = &progress_;
    jpeg_read_header(&info_, TRUE);
    has_many_scans_ = jpeg_has_multiple_scans(&info_) != 0;
  }

  const jpeg_decompress_struct& info() const { return info_; }
  bool has_many_scans() const { return has_many_scans_; }
  const uint8_t* position() const { return source_.next_input_byte; }

  void start_at(int row) {
    const bool has_inks = info_.num_components == 4;
    info_.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    if (has_inks) inks_.resize(size_t{4} * info_.image_width);
    jpeg_start_decompress(&info_);
    if (row > entry_.row) jpeg_skip_scanlines(&info_, row - entry_.row);
  }

  void read_row(uint8_t* out) {
    uint8_t* row = inks_.empty() ? out : inks_.data();
    jpeg_read_scanlines(&info_, &row, 1);
    // Inks are stored inverted, as Adobe's programs have it.
    for (size_t i = 0; i < inks_.size(); i += 4) {
      for (int ink = 0; ink < 3; ++ink) *out++ = (inks_[i + ink] * inks_[i + 3] + 127) / 255;
    }
  }

 private:
  template <typename Info>
  static JpegReader& of(Info* info) {
    return *static_cast<JpegReader*>(info->client_data);
  }

  [[noreturn]] static void fail(j_common_ptr info) {
    char cause[JMSG_LENGTH_MAX];
    info->err->format_message(info, cause);
    throw_corrupt("JPEG", of(info).is_exhausted_ ? "it is cut short" : cause);
  }

  // Cameras and editors leave many harmless flaws. These ones lose pixels.
  static void judge_warning(j_common_ptr info, int /*level*/) {
    const int code = info->err->msg_code;
    if (code == JWRN_HUFF_BAD_CODE || code == JWRN_ARITH_BAD_CODE) fail(info);
    // Some encoders end a whole file a few bits early, which costs only its corner.
    const JpegReader& self = of(info);
    const bool is_in_last_row = self.info_.input_iMCU_row + 1 >= self.info_.total_iMCU_rows;
    if (code == JWRN_HIT_MARKER && (self.is_exhausted_ || !is_in_last_row)) fail(info);
  }

  static void watch(j_common_ptr info) {
    throw_if_stopped(of(info).stop_);
    if (of(info).info_.input_scan_number > kMaxJpegScans) {
      throw InvalidRequest("the JPEG picture has more than the limit of {} scans", kMaxJpegScans);
    }
  }

  static boolean take_piece(j_decompress_ptr info) {
    static constexpr uint8_t kEnd[] = {kMarker, JPEG_EOI};
    JpegReader& self = of(info);
    self.is_exhausted_ = self.next_piece_ == self.entry_.pieces.size();
    // A single Huffman scan shows whether it lacks more than the end marker. Other kinds do not.
    if (self.is_exhausted_ && (self.has_many_scans_ || info->arith_code != 0 || info->output_width == 0)) {
      throw_corrupt("JPEG", "it is cut short");
    }
    const FileBytes piece = self.is_exhausted_ ? kEnd : self.entry_.pieces[self.next_piece_++];
    info->src->next_input_byte = piece.data();
    info->src->bytes_in_buffer = piece.size();
    return TRUE;
  }

  static void skip_bytes(j_decompress_ptr info, long count) {
    jpeg_source_mgr& source = *info->src;
    size_t left = std::max(count, 0L);
    while (left > source.bytes_in_buffer) {
      left -= source.bytes_in_buffer;
      take_piece(info);
    }
    source.next_input_byte += left;
    source.bytes_in_buffer -= left;
  }

  // Restart markers are numbered in turn, from the top of the whole file.
  static boolean check_restart(j_decompress_ptr info, int expected) {
    if (info->unread_marker != JPEG_RST0 + (expected + of(info).entry_.num_restarts) % kNumRestartCodes) {
      throw_corrupt("JPEG", of(info).is_exhausted_ ? "it is cut short" : "a restart marker is missing");
    }
    info->unread_marker = 0;
    return TRUE;
  }

  Entry entry_;
  std::stop_token stop_;
  size_t next_piece_ = 0;
  bool is_exhausted_ = false;
  bool has_many_scans_ = false;
  std::vector<uint8_t> inks_;  // a row of CMYK
  jpeg_error_mgr errors_{};
  jpeg_source_mgr source_{.init_source = [](j_decompress_ptr) {},
                          .fill_input_buffer = take_piece,
                          .skip_input_data = skip_bytes,
                          .resync_to_restart = check_restart,
                          .term_source = [](j_decompress_ptr) {}};
  jpeg_progress_mgr progress_{.progress_monitor = watch};
  Decompressor info_;
};

// The content of the first segment of a header that `is_wanted(marker, content)`, or nothing.
template <typename Predicate>
FileBytes find_segment(FileBytes header, const Predicate& is_wanted) {
  for (size_t at = 2; at + 4 <= header.size();) {
    const uint8_t code = header[at + 1];
    if (header[at] != kMarker || code == kMarker || code == 0) {
      ++at;  // filling
      continue;
    }
    const size_t length = header[at + 2] << 8 | header[at + 3];  // which counts itself
    if (length < 2 || length > header.size() - at - 2) break;
    if (const FileBytes content = header.subspan(at + 4, length - 2); is_wanted(code, content))
      return content;
    at += 2 + length;
  }
  return {};
}

// The restart markers that fall at the start of a row, in a file of one scan.
class Restarts {
 public:
  Restarts(FileBytes bytes, FileBytes header, const JpegReader& reader)
      : bytes_(bytes), header_bytes_(header.size()), height_(static_cast<int>(reader.info().image_height)) {
    const jpeg_decompress_struct& info = reader.info();
    const FileBytes frame = find_segment(header, [](uint8_t code, FileBytes content) {
      return (code == 0xc0 || code == 0xc1) && content.size() > 3;  // the frames of sequential Huffman files
    });
    if (frame.empty() || info.restart_interval == 0 || reader.has_many_scans()) return;
    height_offset_ = frame.data() + 1 - bytes.data();
    const bool is_interleaved = info.num_components > 1;
    const int unit_width = DCTSIZE * (is_interleaved ? info.max_h_samp_factor : 1);
    const int unit_height = DCTSIZE * (is_interleaved ? info.max_v_samp_factor : 1);
    const int units_across = ceil_div<int>(info.image_width, unit_width);
    const int common = std::gcd(units_across, static_cast<int>(info.restart_interval));
    period_rows_ = static_cast<int>(info.restart_interval) / common * unit_height;
    period_restarts_ = units_across / common;
  }

  bool are_frequent() const { return period_rows_ > 0 && period_rows_ <= height_ / 16; }

  Entry entry_above(int row) const {
    // A row's colour is interpolated from the row above too.
    const int num_periods = period_rows_ > 0 ? std::max(row - 1, 0) / period_rows_ : 0;
    if (num_periods == 0) return {.pieces = {bytes_}};
    Entry entry{.row = num_periods * period_rows_, .num_restarts = num_periods * period_restarts_};
    const std::string_view text = as_text(bytes_);
    size_t at = header_bytes_;
    for (int found = 0; found < entry.num_restarts; ++at) {
      at = text.find(static_cast<char>(kMarker), at);
      if (at >= text.size() - 2) throw_corrupt("JPEG", "it is cut short");
      if (bytes_[at + 1] / kNumRestartCodes == JPEG_RST0 / kNumRestartCodes) ++found;
    }
    const int height = height_ - entry.row;
    entry.height = {static_cast<uint8_t>(height >> 8), static_cast<uint8_t>(height)};
    entry.pieces = {bytes_.first(height_offset_), entry.height,
                    bytes_.first(header_bytes_).subspan(height_offset_ + 2), bytes_.subspan(at + 1)};
    return entry;
  }

 private:
  FileBytes bytes_;
  size_t header_bytes_;
  int height_;
  size_t height_offset_ = 0;
  int period_rows_ = 0;  // between two of them; 0 if there are none
  int period_restarts_ = 0;
};

// Rows that are passed over are still Huffman-decoded. That takes time by the byte, and the rest by the
// pixel.
double huffman_share(size_t num_bytes, PixelSize size) {
  constexpr double kPixelsForAByte = 4;
  const double huffman = kPixelsForAByte * static_cast<double>(num_bytes) / static_cast<double>(size.area());
  return (huffman + 0.2) / (huffman + 1.2);
}

}  // namespace

PictureFile read_jpeg_header(FileBytes bytes) {
  const JpegReader reader({.pieces = {bytes}}, {});
  const jpeg_decompress_struct& info = reader.info();
  const PixelSize size{static_cast<int>(info.image_width), static_cast<int>(info.image_height)};
  const FileBytes header(bytes.data(), reader.position());
  const FileBytes exif = find_segment(header, [](uint8_t code, FileBytes content) {
    return code == JPEG_APP0 + 1 && as_text(content).starts_with("Exif");
  });
  const Restarts restarts(bytes, header, reader);

  PictureFile file{
      .layout = {.frame = size, .orientation = exif.empty() ? Orientation{} : exif_orientation(exif)}};
  if (reader.has_many_scans()) {
    file.decoding_bytes = sizeof(JCOEF) * info.num_components * size.area();
  } else {
    file.skip_cost = restarts.are_frequent() ? 0 : huffman_share(bytes.size() - header.size(), size);
  }
  file.open = [restarts](int first_row, const std::stop_token& stop) -> RowReader {
    const auto rows = std::make_shared<JpegReader>(restarts.entry_above(first_row), stop);
    rows->start_at(first_row);
    return std::bind_front(&JpegReader::read_row, rows);
  };
  return file;
}

}  // namespace qwick
