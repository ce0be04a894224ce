#include "server/api_service.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "server/chat_request.h"
#include "server/content_fields.h"
#include "server/json_writer.h"
#include "server/messages_request.h"
#include "server/responses_request.h"

namespace qwick {
namespace {

constexpr std::string_view kHealthPath = "/health";
constexpr std::string_view kRootPath = "/";  // Claude Code probes it
constexpr std::string_view kModelsPath = "/v1/models";
constexpr std::string_view kOneModelPath = "/v1/models/";
constexpr size_t kLargeBodyBytes = size_t{16} << 20;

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

// A POST route has one of the last two functions, and a GET route neither.
struct ApiService::Route {
  std::string_view path;
  Conversation (*read)(const Field&) = nullptr;
  ApiJob (*prepare)(Post&&, const ServedModel&) = nullptr;
  std::string (*answer)(Post&&, const ServedModel&) = nullptr;

  bool is_post() const { return prepare != nullptr || answer != nullptr; }
};

// A POST on its way to the engine.
struct ApiService::Call {
  const Route& route;
  std::shared_ptr<HttpReply> reply;
  std::stop_source abandoned;
  Generation::Clock::time_point arrival = Generation::Clock::now();
  std::shared_ptr<void> life = std::make_shared<bool>();  // ends with its reply
};

const ApiService::Route& ApiService::find_route(const HttpRequest& request) {
  static constexpr std::array kRoutes = {
      Route{.path = "/v1/chat/completions", .read = read_conversation, .prepare = prepare_chat_completion},
      Route{.path = "/v1/completions", .prepare = prepare_completion},
      Route{.path = "/v1/responses", .read = read_responses_conversation, .prepare = prepare_response},
      Route{.path = kMessagesPath, .read = read_messages_conversation, .prepare = prepare_message},
      Route{.path = "/v1/messages/count_tokens",
            .read = read_messages_conversation,
            .answer = count_message_tokens},
      Route{.path = "/tokenize", .read = read_conversation_if_any, .answer = tokenize},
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
  const Call call{route, std::move(reply)};
  if (request.body.size() > kLargeBodyBytes) large_calls_.push_back(call.life);
  call.reply->on_hang_up([abandoned = call.abandoned]() mutable { abandoned.request_stop(); });
  server_.post_to_worker(
      [this, call, body = std::move(request.body)]() mutable { read_post(call, std::move(body)); });
}

// On a worker.
void ApiService::read_post(const Call& call, std::string body) try {
  Post post{Field::parse(std::exchange(body, {}))};
  if (call.route.read != nullptr) {
    post.conversation = call.route.read(post.body);
    apply_media_kwargs(post.body, post.conversation);
  }
  if (!model_.attachments.may_wait(post.conversation)) return answer_post(call, std::move(post));
  server_.post_to_waiter(
      [this, call, post = std::move(post)]() mutable { answer_post(call, std::move(post)); });
} catch (const std::exception&) {
  refuse_post(call);
}

// On a worker or a waiter.
void ApiService::answer_post(const Call& call, Post&& post) try {
  const std::stop_callback follow(stopping_.get_token(),
                                  [abandoned = call.abandoned]() mutable { abandoned.request_stop(); });
  model_.attachments.open(post.conversation, call.abandoned.get_token());
  const Route& route = call.route;
  if (route.answer != nullptr) {
    return server_.post_to_loop(
        [call, response = HttpResponse{.body = route.answer(std::move(post), model_)}] {
          call.reply->send(response);
          spdlog::info("{} done", call.route.path);
        });
  }
  auto generation = std::make_shared<Generation>(route.prepare(std::move(post), model_), *model_.engine,
                                                 server_, call.reply, route.path, call.arrival);
  server_.post_to_loop([this, call, generation] {
    if (!call.reply->is_open()) return spdlog::info("{} cancelled by the client", call.route.path);
    generations_.insert(generation);
    generation->start(
        [this, weak = std::weak_ptr(generation), life = call.life] { generations_.erase(weak.lock()); });
  });
} catch (const std::exception&) {
  refuse_post(call);
}

// In a catch block.
void ApiService::refuse_post(const Call& call) {
  server_.post_to_loop([call, error = ApiError::from_current_exception()] {
    const std::string_view path = call.route.path;
    if (!call.reply->is_open()) return spdlog::info("{} cancelled by the client", path);
    refuse(path, error_shape_of(path), error, *call.reply);
  });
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
  // malloc keeps what each thread frees for that thread, which would come to many copies of a large body.
  if (std::erase_if(large_calls_, [](const auto& life) { return life.expired(); }) > 0)
    server_.post_to_worker([] { malloc_trim(0); });
}

void ApiService::finish_all() {
  stopping_.request_stop();
  const std::optional<std::string> failure = model_.engine->failure();
  const ApiError error = failure ? ApiError(500, *failure) : ApiError(503, "the server is shutting down");
  for (const auto& generation : generations_) generation->fail(error);
}

}  // namespace qwick
