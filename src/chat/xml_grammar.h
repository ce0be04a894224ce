#pragma once

#include <string>

#include "chat/tool_set.h"

namespace qwick {

// The structural tag's format for what follows <function=NAME>, up to and with </function>. A value ends just
// where XmlCall ends it. A strict tool's required parameters come in their declared order, and the optional
// ones anywhere. Throws InvalidRequest for a strict schema that cannot be enforced.
std::string write_xml_body(const Tool& tool);

}  // namespace qwick
