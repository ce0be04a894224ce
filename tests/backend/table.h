#pragma once

// Dense numbers for the references, with the error that a correct back end may add to them.

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace qwick::checks {

struct Table {
  Table() = default;
  Table(int rows, int columns, float value = 0)
      : rows(rows), columns(columns), values(static_cast<size_t>(rows) * columns, value) {}
  Table(int columns, std::vector<float> values)
      : rows(static_cast<int>(values.size() / columns)), columns(columns), values(std::move(values)) {}

  float* operator[](int row) { return values.data() + static_cast<size_t>(row) * columns; }
  const float* operator[](int row) const { return values.data() + static_cast<size_t>(row) * columns; }

  Table slice(int first_row, int num_rows) const;
  void append(const Table& below);

  int rows = 0;
  int columns = 0;
  std::vector<float> values;
};

// Rounding x to p significant bits errs by at most 2^-p * |x|. Taken as uniform, that error has a variance of
// x^2 times these, which is nearly twice the true mean over a binade.
constexpr float kFp32Rounding = 0x1p-48F / 3;
constexpr float kBf16Rounding = 0x1p-16F / 3;
constexpr float kFp8Rounding = 0x1p-8F / 3;

// Exact results, and for each the variance of all the roundings that a back end may make on the way to it.
struct Estimate {
  Estimate() = default;
  Estimate(int rows, int columns) : exact(rows, columns), variance(rows, columns) {}
  explicit Estimate(Table values) : exact(std::move(values)), variance(exact.rows, exact.columns) {}

  Estimate& allow(float rounding);
  Estimate slice(int first_row, int num_rows) const;
  void append(const Estimate& below);

  Table exact;
  Table variance;
};

// Seeded, and the same with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t bits();
  int below(int limit) { return static_cast<int>(bits() % limit); }
  float uniform(float low, float high);
  float normal(float mean, float deviation);
  std::vector<float> normals(int count, float mean, float deviation);
  Table table(int rows, int columns, float deviation = 1);

 private:
  uint64_t seed_;
  uint64_t num_draws_ = 0;
};

// Nearest to BF16.
float rounded(float value);
Table rounded(Table table);

float dot(const float* left, const float* right, int count);
float sigmoid(float value);
inline float silu(float value) { return value * sigmoid(value); }
inline float square(float value) { return value * value; }

// values = gain . values / sqrt(mean(values^2) + epsilon), over as many values as `gain` has.
void rms_norm(float* values, std::span<const float> gain, float epsilon);

using Loop = void (*)(int count, const std::function<void(int)>& body);
void serial_for(int count, const std::function<void(int)>& body);
void parallel_for(int count, const std::function<void(int)>& body);
// Starting threads would take longer than a few rows do.
inline Loop loop_for_rows(int num_rows) { return num_rows > 8 ? parallel_for : serial_for; }

}  // namespace qwick::checks
