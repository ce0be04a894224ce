#include "server/prometheus.h"

#include <fmt/format.h>

#include <algorithm>

namespace qwick {

void Histogram::add(double value) {
  ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
  sum += value;
}

std::string label(std::string_view name, std::string_view text) {
  std::string written = fmt::format("{}=\"", name);
  for (const char byte : text) {
    if (byte == '\\' || byte == '"' || byte == '\n') written += '\\';
    written += byte == '\n' ? 'n' : byte;
  }
  return written + '"';
}

PrometheusWriter& PrometheusWriter::begin(std::string_view name, std::string_view type,
                                          std::string_view help) {
  name_ = name;
  text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  return *this;
}

void PrometheusWriter::sample(double value, std::string_view own_labels, std::string_view suffix) {
  text_ += fmt::format("{}{}{{{}{}{}}} {}\n", name_, suffix, labels_, own_labels.empty() ? "" : ",",
                       own_labels, value);
}

void PrometheusWriter::histogram(std::string_view name, std::string_view help, const Histogram& histogram) {
  begin(name, "histogram", help);
  int64_t count = 0;
  for (size_t i = 0; i < histogram.counts.size(); ++i) {
    // Queries name a bucket by its text, and vLLM writes 1 as 1.0.
    std::string bound = i < histogram.bounds.size() ? fmt::format("{}", histogram.bounds[i]) : "+Inf";
    if (bound.find_first_not_of("0123456789") == std::string::npos) bound += ".0";
    sample(count += histogram.counts[i], label("le", bound), "_bucket");
  }
  sample(count, {}, "_count");
  sample(histogram.sum, {}, "_sum");
}

}  // namespace qwick
