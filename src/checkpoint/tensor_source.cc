#include "checkpoint/tensor_source.h"

#include <fmt/format.h>

#include <functional>
#include <numeric>

#include "base/error.h"

namespace qwick {

StoredRows shaped_rows(const Shape& shape, WeightFormat format) {
  const int64_t rows = std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
  return {.format = format, .rows = static_cast<int>(rows), .columns = static_cast<int>(shape.back())};
}

Shape fp8_scale_shape(const std::string& name, const Shape& shape) {
  Shape scales = shape;
  for (int64_t& extent : std::span(scales).last(2)) {
    if (extent % kFp8Block != 0) {
      throw Error("{0} is FP8 of shape [{1}], but only whole blocks of {2} x {2} are supported", name,
                  fmt::join(shape, ", "), kFp8Block);
    }
    extent /= kFp8Block;
  }
  return scales;
}

}  // namespace qwick
