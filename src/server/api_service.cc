#include "server/api_service.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "server/json_writer.h"
#include "server/routes.h"

namespace qwick {
namespace {

constexpr std::string_view kHealthPath = "/health";
constexpr std::string_view kRootPath = "/";  // Claude Code probes it
constexpr std::string_view kModelsPath = "/v1/models";
constexpr std::string_view kOneModelPath = "/v1/models/";

// The message may quote the request, so the log gets only the field or the code.
void refuse(std::string_view route, ErrorShape shape, const ApiError& error, HttpReply& reply) {
  const std::string& cause = error.code().empty() ? error.field() : error.code();
  spdlog::info("{} refused with {}{}{}", route, error.status(), cause.empty() ? "" : ": ", cause);
  reply.send(error.response(shape));
}

HttpResponse preflight_response(const HttpRequest& request) {
  return {.status = 204,
          .headers = {
              {"Access-Control-Allow-Methods", "GET, POST"},
              {"Access-Control-Allow-Headers", std::string(request.header("access-control-request-headers"))},
              {"Access-Control-Max-Age", "600"}}};
}

}  // namespace

// A POST route has one of the two functions, and a GET route neither.
struct ApiService::Route {
  std::string_view path;
  ApiJob (*prepare)(const Field&, const ServedModel&) = nullptr;
  std::string (*answer)(const Field&, const ServedModel&) = nullptr;

  bool is_post() const { return prepare != nullptr || answer != nullptr; }
};

const ApiService::Route& ApiService::find_route(const HttpRequest& request) {
  static constexpr std::array kRoutes = {
      Route{.path = "/v1/chat/completions", .prepare = prepare_chat_completion},
      Route{.path = "/v1/completions", .prepare = prepare_completion},
      Route{.path = "/v1/responses", .prepare = prepare_response},
      Route{.path = kMessagesPath, .prepare = prepare_message},
      Route{.path = "/v1/messages/count_tokens", .answer = count_message_tokens},
      Route{.path = "/tokenize", .answer = tokenize},
      Route{.path = "/detokenize", .answer = detokenize},
      Route{.path = kModelsPath},
      Route{.path = kHealthPath},
      Route{.path = kRootPath},
  };
  const std::string_view path =
      request.path.starts_with(kOneModelPath) ? kModelsPath : std::string_view(request.path);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  if (route == kRoutes.end()) {
    std::string known;
    for (const Route& other : kRoutes) known += fmt::format("{}{}", known.empty() ? "" : ", ", other.path);
    throw ApiError(404, fmt::format("there is no route {:.200}; there are {}", path, known), "",
                   "unknown_route");
  }
  const bool is_get = request.method == "GET" || request.method == "HEAD";
  if (route->is_post() ? request.method != "POST" : !is_get) {
    throw ApiError(405, fmt::format("{} takes only {}", path, route->is_post() ? "POST" : "GET"), "",
                   "wrong_method");
  }
  return *route;
}

ApiService::ApiService(HttpServer& server, ServedModel model, AccessRules access)
    : server_(server), model_(std::move(model)), access_(std::move(access)) {
  model_.engine->on_failure([&server](const std::string& /*message*/) { server.stop(); });
}

bool ApiService::screen(const HttpRequest& request, HttpReply& reply) {
  try {
    access_.check_host(request);
    access_.check_origin(request);
    if (const std::string_view origin = request.header("origin"); !origin.empty()) {
      reply.add_header("Access-Control-Allow-Origin", origin);
      reply.add_header("Vary", "Origin");
    }
    if (request.method == "OPTIONS") return true;
    if (request.path != kHealthPath) access_.check_key(request);
    find_route(request);
    return true;
  } catch (const ApiError& error) {
    refuse("Request", error_shape_of(request.path), error, reply);
    return false;
  }
}

void ApiService::handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  if (request.method == "OPTIONS") return reply->send(preflight_response(request));
  const Route& route = find_route(request);
  if (!route.is_post()) return reply->send(answer_get(request.path));
  server_.post_to_worker([this, &route, body = std::move(request.body), reply = std::move(reply),
                          arrival = Generation::Clock::now()] { answer_post(route, body, reply, arrival); });
}

// On a worker.
void ApiService::answer_post(const Route& route, const std::string& body,
                             const std::shared_ptr<HttpReply>& reply, Generation::Clock::time_point arrival) {
  try {
    const Field fields = Field::parse(body);
    if (route.answer != nullptr) {
      return server_.post_to_loop(
          [&route, reply, response = HttpResponse{.body = route.answer(fields, model_)}] {
            reply->send(response);
            spdlog::info("{} done", route.path);
          });
    }
    auto generation = std::make_shared<Generation>(route.prepare(fields, model_), *model_.engine, server_,
                                                   reply, route.path, arrival);
    server_.post_to_loop([this, &route, generation, reply] {
      if (!reply->is_open()) return spdlog::info("{} cancelled by the client", route.path);
      generations_.insert(generation);
      generation->start([this, weak = std::weak_ptr(generation)] { generations_.erase(weak.lock()); });
    });
  } catch (const std::exception&) {
    server_.post_to_loop([&route, reply, error = ApiError::from_current_exception()] {
      refuse(route.path, error_shape_of(route.path), error, *reply);
    });
  }
}

HttpResponse ApiService::answer_get(std::string_view path) const {
  HttpResponse response;
  JsonWriter json(response.body);
  const auto write_model = [&](const std::string& name) {
    json.begin_object().key("id").string(name).key("object").string("model");
    json.key("created").integer(start_time_).key("owned_by").string("qwick");
    json.key("max_model_len").integer(model_.engine->max_length()).end_object();
  };
  if (path == kHealthPath || path == kRootPath) {
    json.begin_object().key("status").string("ok").end_object();
  } else if (path.size() > kOneModelPath.size()) {
    write_model(model_.names.front());  // any name means the one model
  } else {
    json.begin_object().key("object").string("list").key("data").begin_array();
    for (const std::string& name : model_.names) write_model(name);
    json.end_array().end_object();
  }
  return response;
}

HttpResponse ApiService::refusal(int status, std::string_view message) const {
  spdlog::info("Request refused with {}: {}", status, message);
  return ApiError(status, std::string(message)).response();
}

void ApiService::tick() {
  for (const auto& generation : generations_) generation->keep_alive();
}

void ApiService::finish_all() {
  const std::optional<std::string> failure = model_.engine->failure();
  const ApiError error = failure ? ApiError(500, *failure) : ApiError(503, "the server is shutting down");
  for (const auto& generation : generations_) generation->fail(error);
}

}  // namespace qwick
