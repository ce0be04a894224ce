#pragma once

#include <cstdint>

namespace qwick {

// A cache serves an owner only what that owner brought. A hit shows in the time that a request takes, and
// would tell one client what another has sent.
enum class CacheOwner : uint64_t {};

}  // namespace qwick
