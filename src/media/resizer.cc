#include "media/resizer.h"

#include <algorithm>
#include <cstring>

#include "base/numbers.h"
#include "media/stop.h"

namespace qwick {
namespace {

// Finished rows are placed this many at a time, so that a transposition fills whole cache lines.
constexpr int kTransposedRows = 32;

// Rows that start white, and that are used in turn.
class RowRing {
 public:
  RowRing(int num_rows, size_t row_bytes)
      // An odd number of cache lines, so that a column does not fall into a few of the cache's sets.
      : num_rows_(num_rows),
        stride_(round_up<size_t>(row_bytes, 64) | 64),
        bytes_(num_rows * stride_, kWhite) {}

  uint8_t* operator[](int row) { return bytes_.data() + row % num_rows_ * stride_; }
  size_t stride() const { return stride_; }

 private:
  int num_rows_;
  size_t stride_;
  std::vector<uint8_t> bytes_;
};

// `step` is the distance between the source's pixels.
void copy_pixels(const uint8_t* from, ptrdiff_t step, int count, uint8_t* to) {
  // Four bytes move faster than three, and the next pixel overwrites the fourth.
  for (; count > 1; --count, from += step, to += 3) std::memcpy(to, from, 4);
  std::memcpy(to, from, 3);
}

}  // namespace

Resizer::Resizer(const Layout& layout, PixelSize target)
    : layout_(layout),
      target_(target),
      across_(layout.canvas.width, layout.orientation.apply(target).width, layout.orientation.flips_x),
      down_(layout.canvas.height, layout.orientation.apply(target).height, layout.orientation.flips_y) {}

void Resizer::run(int first, int end, const std::function<RowReader(int)>& open, std::span<uint8_t> out,
                  const std::stop_token& stop) const {
  // Each pass rounds and clips, so their order shows. The upright picture's rows come first.
  const bool transposes = layout_.orientation.transposes;
  const bool filters_before = !across_.is_identity && !transposes;
  const bool filters_after = !across_.is_identity && transposes;
  const size_t canvas_bytes = layout_.canvas.row_bytes();
  const size_t target_bytes = size_t{3} * across_.num_outputs;
  const size_t mixed_bytes = filters_before ? target_bytes : canvas_bytes;
  const int batch = transposes ? kTransposedRows : 1;
  RowRing unfiltered(1, canvas_bytes + slack_bytes(across_));
  RowRing inputs(down_.num_taps, mixed_bytes + slack_bytes(across_));
  RowRing finished(batch, target_bytes + slack_bytes(across_));

  RowReader read_row;
  const auto read_canvas_row = [&](int y, uint8_t* row) {
    throw_if_stopped(stop);
    if (y < layout_.top || y >= layout_.top + layout_.frame.height) {
      std::memset(row, kWhite, canvas_bytes);
      return;
    }
    if (!read_row) read_row = open(y - layout_.top);
    read_row(row + 3 * layout_.left);
  };

  std::vector<const uint8_t*> taps(down_.num_taps);
  int next = down_.starts[first];
  for (int y = first; y < end; ++y) {
    for (; next < down_.starts[y] + down_.counts[y]; ++next) {
      read_canvas_row(next, filters_before ? unfiltered[0] : inputs[next]);
      if (filters_before) filter_row(across_, unfiltered[0], inputs[next]);
    }
    for (int tap = 0; tap < down_.num_taps; ++tap) taps[tap] = inputs[down_.starts[y] + tap];
    mix_rows(down_, y, taps.data(), mixed_bytes, filters_after ? unfiltered[0] : finished[y - first]);
    if (filters_after) filter_row(across_, unfiltered[0], finished[y - first]);
    if (const int count = (y - first) % batch + 1; count == batch || y + 1 == end) {
      place(finished[0], finished.stride(), y + 1 - count, count, out.data());
    }
  }
}

void Resizer::place(const uint8_t* rows, size_t stride, int first, int count, uint8_t* out) const {
  const auto [flips_x, flips_y, transposes] = layout_.orientation;
  const int width = across_.num_outputs;
  if (flips_y) first = num_rows() - first - count;
  if (transposes) {
    const auto step = static_cast<ptrdiff_t>(stride);
    if (flips_y) rows += (count - 1) * step;
    for (int x = 0; x < width; ++x) {
      uint8_t* to = out + (flips_x ? width - 1 - x : x) * target_.row_bytes() + 3 * first;
      copy_pixels(rows + 3 * x, flips_y ? -step : step, count, to);
    }
  } else if (flips_x) {
    copy_pixels(rows + 3 * (width - 1), -3, width, out + first * target_.row_bytes());
  } else {
    std::memcpy(out + first * target_.row_bytes(), rows, target_.row_bytes());
  }
}

}  // namespace qwick
