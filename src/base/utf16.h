#pragma once

#include <string_view>

namespace qwick {

// For a text that starts with ASCII, as JSON does. Windows PowerShell's `>` writes such files.
inline bool is_utf16(std::string_view text) {
  return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
         (text.size() >= 2 && (text[0] == 0) != (text[1] == 0));
}

}  // namespace qwick
