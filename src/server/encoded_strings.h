#pragma once

// Files in base64 are nearly all of a large body, and clients send them again on every turn. The JSON parser
// takes a byte at a time and keeps two copies, so these go around it.

#include <map>
#include <string>
#include <string_view>

namespace qwick {

struct SplitJson {
  std::string rest;                       // with "" for each of the strings; empty if there are none
  std::map<size_t, std::string> strings;  // unescaped, by how many keys and strings come before them
};

// Takes out the long strings of printable ASCII that have no spaces, and no escapes but those that base64 is
// given: \/, \n and \r. The rest is valid JSON if and only if the whole is.
SplitJson take_encoded_strings(std::string_view json);

}  // namespace qwick
