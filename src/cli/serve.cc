#include "cli/serve.h"

#include <spdlog/spdlog.h>

#include <csignal>

#include "cli/loaded_model.h"
#include "server/api_service.h"

namespace qwick {
namespace {

struct Example {
  std::string_view path;
  std::string body;
};

Example example_request(const LoadedModel& model) {
  if (model.served().tokenizer == nullptr) {
    return {"/v1/completions", R"({"prompt": [1, 2, 3], "return_token_ids": true})"};
  }
  if (model.served().chat_template == nullptr)
    return {"/v1/completions", R"({"prompt": "Once upon a time"})"};
  return {"/v1/chat/completions",
          fmt::format(R"({{"messages": [{{"role": "user", "content": "{}"}}]}})",
                      model.is_tiny() ? "What is 12 + 30?" : "Why is the sky blue? Answer briefly.")};
}

void announce(const LoadedModel& model, const std::string& url, bool needs_key) {
  const Example example = example_request(model);
  fmt::print("\nServing {} at {}/v1\nTry:\n  curl {}{} -H 'Content-Type: application/json'{} -d '{}'\n\n",
             model.served().names.front(), url, url, example.path,
             needs_key ? R"( -H "Authorization: Bearer $QWICK_API_KEY")" : "", example.body);
  std::fflush(stdout);
}

}  // namespace

void serve(const ServeOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  std::signal(SIGPIPE, SIG_IGN);  // a closed log must not end the service

  const bool has_key = !options.access.api_keys.empty();
  if (!has_key && !is_loopback(options.host)) {
    if (!options.allows_unauthenticated) {
      throw Error("--host {} lets other machines in, so it needs --api-key KEY, or --allow-unauthenticated",
                  options.host);
    }
    spdlog::warn("Anyone who can reach {} may use this server, as it has no --api-key", options.host);
  }

  // The port comes first, so that a busy one is reported before a long download.
  HttpServer server(options.host, options.port);
  LoadedModel model(options.model);
  AccessRules access = options.access;
  access.allowed_hosts.push_back(options.host);
  ApiService service(server, model.served(), std::move(access));
  server.stop_on_signals();
  spdlog::info("Ready in {:.1f} s, listening on {}",
               std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), options.host);
  announce(model, server.url(), has_key);

  server.run(service);
  if (const auto failure = model.engine().failure()) throw Error("the engine failed: {}", *failure);
  spdlog::info("Stopped");
}

}  // namespace qwick
