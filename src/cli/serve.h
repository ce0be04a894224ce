#pragma once

#include <string>

#include "cli/model_options.h"
#include "server/api_service.h"

namespace qwick {

struct ServeOptions {
  ModelOptions model;
  std::string host = "127.0.0.1";
  int port = 8000;
  ServiceOptions service;
  int drain_seconds = kDefaultDrainSeconds;
  bool allows_unauthenticated = false;
};

// `qwick serve`. Returns on SIGINT or SIGTERM, and throws if the engine fails.
void serve(const ServeOptions& options);

}  // namespace qwick
