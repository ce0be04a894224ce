#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace qwick {
namespace {

struct Sequence {
  size_t size;  // of the longest run that a character could start with, but at least 1
  enum { kComplete, kUnfinished, kInvalid } state;
};

// Follows the Unicode standard's table of well-formed byte sequences.
Sequence scan(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {1, Sequence::kComplete};
  if (lead < 0xC2 || lead > 0xF4) return {1, Sequence::kInvalid};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {i, Sequence::kUnfinished};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < lowest || byte > highest) return {i, Sequence::kInvalid};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {size, Sequence::kComplete};
}

// The offset of the first byte from `offset` on that is not ASCII, or the size.
size_t skip_ascii(std::string_view bytes, size_t offset) {
  for (uint64_t word = 0; offset + sizeof(word) <= bytes.size(); offset += sizeof(word)) {
    std::memcpy(&word, &bytes[offset], sizeof(word));
    if ((word & 0x8080808080808080) != 0) break;
  }
  while (offset < bytes.size() && static_cast<unsigned char>(bytes[offset]) < 0x80) ++offset;
  return offset;
}

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_NFC would do, but it orders combining marks in quadratic time.
void append_nfc(std::string_view part, std::vector<utf8proc_int32_t>& codes, std::string& text) {
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  codes.clear();
  while (!part.empty()) {
    const Character character = first_character(part);
    part.remove_prefix(character.size);
    std::array<utf8proc_int32_t, 4> pieces;  // no canonical decomposition is longer
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code), pieces.data(),
                                               pieces.size(), kOptions, nullptr);
    codes.insert(codes.end(), pieces.begin(), pieces.begin() + count);
  }
  const auto is_starter = [](auto code) { return combining_class(code) == 0; };
  const auto by_class = [](auto left, auto right) { return combining_class(left) < combining_class(right); };
  for (auto begin = codes.begin(); begin != codes.end();) {
    begin = std::find_if_not(begin, codes.end(), is_starter);
    const auto end = std::find_if(begin, codes.end(), is_starter);
    if (!std::is_sorted(begin, end, by_class)) std::stable_sort(begin, end, by_class);
    begin = end;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions));
  for (const auto code : codes) append_character(text, code);
}

// Whether NFC keeps this character, and never joins it to the one before.
bool is_inert(char32_t code) {
  // U+11A7 is here because utf8proc swallows it after a Hangul syllable.
  return code < 0x300 || (code >= 0x4E00 && code <= 0x9FFF) || code == 0x11A7;
}

}  // namespace

size_t find_invalid_utf8(std::string_view bytes) {
  for (size_t offset = 0; (offset = skip_ascii(bytes, offset)) < bytes.size();) {
    const Sequence sequence = scan(bytes.substr(offset));
    if (sequence.state != Sequence::kComplete) return offset;
    offset += sequence.size;
  }
  return std::string_view::npos;
}

void move_as_utf8(std::string& bytes, std::string& text, bool is_final) {
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Sequence sequence = scan(rest);
    if (sequence.state == Sequence::kUnfinished && !is_final) break;
    text += sequence.state == Sequence::kComplete ? rest.substr(0, sequence.size) : "\uFFFD";
    rest.remove_prefix(sequence.size);
  }
  bytes.erase(0, bytes.size() - rest.size());
}

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const size_t size = std::min<size_t>(lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4, text.size());
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) code = code << 6 | (text[i] & 0x3F);
  return {code, size};
}

Character last_character(std::string_view text) {
  size_t begin = text.size() - 1;
  while (begin > 0 && is_continuation_byte(text[begin])) --begin;
  return first_character(text.substr(begin));
}

void append_character(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes;
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

std::string to_nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  std::vector<utf8proc_int32_t> codes;
  size_t done = 0;
  size_t last_inert = 0;
  bool needs_work = false;  // from last_inert on
  const auto normalize_up_to = [&](size_t end) {
    result += text.substr(done, last_inert - done);
    append_nfc(text.substr(last_inert, end - last_inert), codes, result);
    done = end;
    needs_work = false;
  };
  for (size_t offset = 0; offset < text.size();) {
    const Character character = first_character(text.substr(offset));
    if (is_inert(character.code)) {
      if (needs_work) normalize_up_to(offset);
      if (character.size == 1) offset = skip_ascii(text, offset) - 1;
      last_inert = offset;
    } else {
      needs_work = true;
    }
    offset += character.size;
  }
  if (needs_work) normalize_up_to(text.size());
  result += text.substr(done);
  return result;
}

}  // namespace qwick
