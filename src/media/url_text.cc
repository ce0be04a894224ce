#include "media/url_text.h"

#include <array>
#include <charconv>
#include <cstdint>

#include "base/error.h"

namespace qwick {
namespace {

// Negative, so that they show in the union of four shifted digits.
constexpr int kInvalid = -1;
constexpr int kSpace = -2;

constexpr std::array<int8_t, 256> kDigits = [] {
  std::array<int8_t, 256> digits{};
  digits.fill(kInvalid);
  int8_t value = 0;
  for (const uint8_t letter :
       std::string_view("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")) {
    digits[letter] = value++;
  }
  digits['-'] = digits['+'];
  digits['_'] = digits['/'];
  for (const uint8_t space : std::string_view(" \t\r\n")) digits[space] = kSpace;
  return digits;
}();

int digit(char letter) { return kDigits[static_cast<uint8_t>(letter)]; }

}  // namespace

std::string percent_decode(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t at = 0; at < text.size(); ++at) {
    auto byte = static_cast<uint8_t>(text[at]);
    if (uint8_t escaped = 0;
        byte == '%' && at + 2 < text.size() &&
        std::from_chars(&text[at + 1], &text[at + 1] + 2, escaped, 16).ptr == &text[at + 1] + 2) {
      byte = escaped;
      at += 2;
    }
    plain.push_back(static_cast<char>(byte));
  }
  return plain;
}

void base64_decode(std::string_view text, const std::function<void(std::string_view)>& take) {
  text = text.substr(0, text.find_last_not_of("= \t\r\n") + 1);
  std::array<char, 3 << 13> buffer;
  size_t size = 0;
  for (size_t at = 0; at < text.size();) {
    int count = 4;
    int bits = kInvalid;
    if (at + 4 <= text.size()) {
      bits =
          digit(text[at]) << 18 | digit(text[at + 1]) << 12 | digit(text[at + 2]) << 6 | digit(text[at + 3]);
    }
    if (bits >= 0) [[likely]] {
      at += 4;
    } else {
      for (bits = count = 0; count < 4 && at < text.size(); ++at) {
        const int value = digit(text[at]);
        if (value == kInvalid)
          throw InvalidRequest("the data URL is not valid base64, at character {}", at + 1);
        if (value != kSpace) bits |= value << (18 - 6 * count++);
      }
      if (count < 2) throw InvalidRequest("the data URL is not valid base64: it is cut short");
    }
    buffer[size] = static_cast<char>(bits >> 16);
    buffer[size + 1] = static_cast<char>(bits >> 8);
    buffer[size + 2] = static_cast<char>(bits);
    size += count - 1;
    if (size == buffer.size() || at == text.size()) {
      take({buffer.data(), size});
      size = 0;
    }
  }
}

}  // namespace qwick
