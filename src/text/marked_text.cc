#include "text/marked_text.h"

#include <algorithm>

namespace qwick {

MarkedText MarkedText::trusted(std::string text) {
  MarkedText result;
  result.text_ = std::move(text);
  return result;
}

MarkedText MarkedText::from_request(std::string text) {
  MarkedText result = trusted(std::move(text));
  result.mark(0, result.size());
  return result;
}

bool MarkedText::has_mark(size_t begin, size_t end) const {
  const auto first = first_mark_ending_after(begin);
  return begin < end && first != marks_.end() && first->begin < end;
}

size_t MarkedText::find_mark(size_t begin) const {
  const auto first = first_mark_ending_after(begin);
  return first != marks_.end() ? std::max(first->begin, begin) : std::string::npos;
}

void MarkedText::append(std::string_view text, bool is_from_request) {
  if (is_from_request) mark(size(), size() + text.size());
  text_ += text;
}

void MarkedText::append(const MarkedText& other, size_t begin, size_t end) {
  for (auto range = other.first_mark_ending_after(begin); range != other.marks_.end() && range->begin < end;
       ++range) {
    mark(size() + std::max(range->begin, begin) - begin, size() + std::min(range->end, end) - begin);
  }
  text_.append(other.text_, begin, end - begin);
}

void MarkedText::mark(size_t begin, size_t end) {
  if (begin == end) return;
  if (!marks_.empty() && marks_.back().end == begin) {
    marks_.back().end = end;
  } else {
    marks_.push_back({begin, end});
  }
}

std::vector<MarkedText::Range>::const_iterator MarkedText::first_mark_ending_after(size_t offset) const {
  return std::partition_point(marks_.begin(), marks_.end(),
                              [&](const Range& range) { return range.end <= offset; });
}

}  // namespace qwick
