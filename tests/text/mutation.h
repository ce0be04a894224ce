#pragma once

#include <random>
#include <span>
#include <string>
#include <string_view>

namespace qwick {

// Makes one to three random edits: a cut, a copy from elsewhere, a changed byte, or one of `words`.
inline std::string mutate(std::string text, std::span<const std::string_view> words, std::mt19937& random) {
  for (size_t edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const size_t position = random() % text.size();
    const size_t size = random() % 12;
    switch (random() % 5) {
      case 0: text.erase(position, size); break;
      case 1: text.insert(position, text.substr(random() % text.size(), 4 * size)); break;
      case 2: text[position] = static_cast<char>(random()); break;
      case 3: text.insert(position, words[random() % words.size()]); break;
      default: text.replace(position, size, words[random() % words.size()]);
    }
  }
  return text;
}

}  // namespace qwick
