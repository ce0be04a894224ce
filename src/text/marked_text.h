#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace qwick {

// Text that knows which of its bytes came from a request. Those never become part of a special token.
class MarkedText {
 public:
  MarkedText() = default;
  static MarkedText trusted(std::string text);
  static MarkedText from_request(std::string text);

  const std::string& str() const { return text_; }
  size_t size() const { return text_.size(); }

  // Whether any byte of [begin, end) came from a request.
  bool has_mark(size_t begin, size_t end) const;
  // The first such byte from `begin` on, or npos.
  size_t find_mark(size_t begin) const;

  void append(std::string_view text, bool is_from_request);
  void append(const MarkedText& other, size_t begin, size_t end);  // `other` is never this one

 private:
  struct Range {
    size_t begin;
    size_t end;
  };

  void mark(size_t begin, size_t end);
  std::vector<Range>::const_iterator first_mark_ending_after(size_t offset) const;

  std::string text_;
  std::vector<Range> marks_;  // in order, and never touching
};

}  // namespace qwick
