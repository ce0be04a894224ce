#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace qwick {

// A percent sign that starts no escape stays as it is.
std::string percent_decode(std::string_view text);

// Takes either alphabet, with or without padding and line breaks, and hands on the bytes in pieces that fit
// the cache. Throws InvalidRequest for anything else.
void base64_decode(std::string_view text, const std::function<void(std::string_view)>& take);

}  // namespace qwick
