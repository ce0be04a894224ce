#pragma once

// Prometheus' text format.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace qwick {

constexpr std::string_view kPrometheusType = "text/plain; version=0.0.4; charset=utf-8";

struct Histogram {
  explicit Histogram(std::vector<double> upper_bounds)
      : bounds(std::move(upper_bounds)), counts(bounds.size() + 1) {}

  void add(double value);

  std::vector<double> bounds;
  std::vector<int64_t> counts;  // of each bucket alone; the last has no bound
  double sum = 0;
};

// Such as `name="text"`.
std::string label(std::string_view name, std::string_view text);

class PrometheusWriter {
 public:
  // Every sample gets these labels, of which there must be some.
  explicit PrometheusWriter(std::string labels) : labels_(std::move(labels)) {}

  // Each begins a family. The samples of the first two follow.
  PrometheusWriter& counter(std::string_view name, std::string_view help) {
    return begin(name, "counter", help);
  }
  PrometheusWriter& gauge(std::string_view name, std::string_view help) { return begin(name, "gauge", help); }
  void histogram(std::string_view name, std::string_view help, const Histogram& histogram);

  void sample(double value, std::string_view own_labels = {}, std::string_view suffix = {});

  std::string take_text() { return std::move(text_); }

 private:
  PrometheusWriter& begin(std::string_view name, std::string_view type, std::string_view help);

  std::string labels_;
  std::string name_;
  std::string text_;
};

}  // namespace qwick
