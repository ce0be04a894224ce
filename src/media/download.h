#pragma once

#include <span>

#include "media/source.h"

namespace qwick {

// A host's name or address as `download` compares it. Throws Error if it is neither.
std::string canonical_host(const std::string& domain);

// Fetches an http(s) URL. It and each redirect must name one of `allowed_hosts`, or, if there are none, lead
// to a public address.
void download(std::string_view url, std::span<const std::string> allowed_hosts,
              std::chrono::milliseconds silence, Intake& intake);

}  // namespace qwick
