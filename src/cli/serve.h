#pragma once

#include <string>

#include "cli/model_options.h"
#include "server/access.h"

namespace qwick {

struct ServeOptions {
  ModelOptions model;
  std::string host = "127.0.0.1";
  int port = 8000;
  AccessRules access;
  bool allows_unauthenticated = false;
};

// `qwick serve`. Returns on SIGINT or SIGTERM, and throws if the engine fails.
void serve(const ServeOptions& options);

}  // namespace qwick
