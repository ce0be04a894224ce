#pragma once

#include <string>
#include <string_view>

namespace qwick {

struct Character {
  char32_t code;
  size_t size;  // in bytes
};

constexpr bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

// The offset of the first byte that is not valid UTF-8, or npos.
size_t find_invalid_utf8(std::string_view bytes);

// Moves `bytes` to `text`, with one U+FFFD for each longest run that starts a character but does not make
// one, as Unicode recommends. Unless `is_final`, a character that more bytes could finish stays behind.
void move_as_utf8(std::string& bytes, std::string& text, bool is_final);

// All of these take valid UTF-8; the first two, at least one character.
Character first_character(std::string_view text);
Character last_character(std::string_view text);
void append_character(std::string& text, char32_t code);
std::string to_nfc(std::string_view text);

}  // namespace qwick
