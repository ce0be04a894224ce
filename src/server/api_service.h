#pragma once

#include <ctime>
#include <memory>
#include <stop_token>
#include <unordered_set>
#include <vector>

#include "server/access.h"
#include "server/generation.h"
#include "server/http.h"
#include "server/routes.h"

namespace qwick {

// Serves a model's routes. It stops the server if the engine fails.
class ApiService final : public HttpService {
 public:
  // `server` must outlive the model's engine.
  ApiService(HttpServer& server, ServedModel model, AccessRules access);

  bool screen(const HttpRequest& request, HttpReply& reply) override;
  void handle(HttpRequest request, std::shared_ptr<HttpReply> reply) override;
  HttpResponse refusal(int status, std::string_view message) const override;
  void tick() override;
  void finish_all() override;

 private:
  struct Route;
  struct Call;

  static const Route& find_route(const HttpRequest& request);
  void read_post(const Call& call, std::string body);
  void answer_post(const Call& call, Post&& post);
  void refuse_post(const Call& call);
  HttpResponse answer_get(std::string_view path) const;

  HttpServer& server_;
  const ServedModel model_;
  const AccessRules access_;
  const std::time_t start_time_ = std::time(nullptr);
  std::unordered_set<std::shared_ptr<Generation>> generations_;
  std::vector<std::weak_ptr<void>> large_calls_;
  std::stop_source stopping_;
};

}  // namespace qwick
