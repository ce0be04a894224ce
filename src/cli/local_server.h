#pragma once

#include <thread>

#include "cli/loaded_model.h"
#include "server/api_service.h"

namespace qwick {

// Loads a model and serves it on a free loopback port, in the background, until it is destroyed.
class LocalServer {
 public:
  explicit LocalServer(const ModelOptions& options)
      : model_(options), service_(server_, {}), thread_([this] { server_.run(service_); }) {
    service_.serve(model_.served());
  }
  ~LocalServer() {
    server_.stop();
    thread_.join();
  }

  std::string url() const { return server_.url(); }
  LoadedModel& model() { return model_; }

 private:
  HttpServer server_{"127.0.0.1", 0};
  LoadedModel model_;
  ApiService service_;
  std::thread thread_;
};

}  // namespace qwick
