#pragma once

#include <functional>
#include <span>
#include <stop_token>

#include "media/filter.h"
#include "media/layout.h"

namespace qwick {

// Writes a frame's next row, as RGB.
using RowReader = std::function<void(uint8_t* row)>;

// Resizes a frame and turns it upright while it is being decoded, so that only a few of its rows are held.
class Resizer {
 public:
  Resizer(const Layout& layout, PixelSize target);

  // Of the target, in the stored orientation. Threads may make different rows at once.
  int num_rows() const { return down_.num_outputs; }

  // Makes those from `first` to before `end`. `open` is called at most once, with the first row of the frame
  // that they need. `out` is the whole target: [height, width, RGB].
  void run(int first, int end, const std::function<RowReader(int first_row)>& open, std::span<uint8_t> out,
           const std::stop_token& stop) const;

 private:
  void place(const uint8_t* rows, size_t stride, int first, int count, uint8_t* out) const;

  Layout layout_;
  PixelSize target_;
  Filter across_;
  Filter down_;
};

}  // namespace qwick
