#pragma once

// Who may use the server. Each check throws an ApiError that names the flag which would allow the request.

#include <string>
#include <vector>

#include "base/cache_owner.h"
#include "server/http.h"

namespace qwick {

struct AccessRules {
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_hosts;    // beside localhost and numeric addresses; "*" for any
  std::vector<std::string> allowed_origins;  // beside the server's own; "*" for any

  // Without a key, a web page could reach the server by pointing a name of its own at this machine.
  void check_host(const HttpRequest& request) const;
  void check_origin(const HttpRequest& request) const;
  // Returns the one of `api_keys` that the request has, if there are any.
  std::string_view check_key(const HttpRequest& request) const;
};

// Each key has caches of its own, and so has each salt that its requests bring. Either may be empty.
CacheOwner cache_owner(std::string_view api_key, std::string_view salt);

}  // namespace qwick
