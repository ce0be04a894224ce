// Lets the Python tests call the tokenizer, Jinja and chat templates. Each line of input is a JSON request,
// and each line of output holds its "result" or its "error".

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "chat/chat_template.h"
#include "chat/generation_defaults.h"
#include "text/detokenizer.h"
#include "text/jinja/template.h"

namespace qwick {
namespace {

Role to_role(const std::string& name) {
  static const std::map<std::string, Role> kRoles = {{"system", Role::kSystem},
                                                     {"developer", Role::kDeveloper},
                                                     {"user", Role::kUser},
                                                     {"assistant", Role::kAssistant},
                                                     {"tool", Role::kTool}};
  return kRoles.at(name);
}

Conversation to_conversation(const Json& request) {
  Conversation conversation;
  for (const Json& entry : request.at("messages")) {
    Message& message = conversation.messages.emplace_back();
    message.role = to_role(entry.at("role"));
    message.text = entry.value("content", "");
    message.reasoning = entry.value("reasoning_content", "");
    message.tool_call_id = entry.value("tool_call_id", "");
    for (const Json& call : entry.value("tool_calls", Json::array())) {
      const Json& function = call.at("function");
      message.tool_calls.push_back({call.at("id"), function.at("name"), function.at("arguments")});
    }
  }
  for (const Json& tool : request.value("tools", Json::array())) conversation.tools.push_back(tool.dump());
  if (request.contains("chat_template_kwargs"))
    conversation.template_kwargs = request["chat_template_kwargs"].dump();
  conversation.add_generation_prompt = request.value("add_generation_prompt", true);
  if (request.contains("thinks")) conversation.thinks = request["thinks"].get<bool>();
  conversation.reasoning_effort = request.value("reasoning_effort", "");
  if (request.contains("default_kwargs"))
    conversation.default_template_kwargs = request["default_kwargs"].dump();
  return conversation;
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

class Probe {
 public:
  Json answer(const Json& request) {
    const std::string action = request.at("action");
    if (action == "load") return load(request.at("folder"));
    if (action == "encode") {
      return tokenizer_.value().encode(request.at("text").get<std::string>(),
                                       request.value("add_special_tokens", false));
    }
    if (action == "encode_request")
      return tokenizer_.value().encode(MarkedText::from_request(request.at("text")));
    if (action == "decode") return decode(request.at("tokens"), request.value("skip_special_tokens", false));
    if (action == "end_tokens") {
      return find_end_tokens(request.at("configured").get<std::vector<TokenId>>(), tokenizer_.value());
    }
    if (action == "sampling") return read_sampling(request.at("folder"));
    if (action == "jinja") {
      const jinja::Value variables = jinja::parse_json(request.at("variables").get<std::string>());
      return jinja::Template(request.at("source").get<std::string>()).render(*variables.get_dict()).str();
    }
    if (action == "chat") return chat(request);
    throw std::invalid_argument("unknown action " + action);
  }

 private:
  Json load(const std::string& folder) {
    tokenizer_ = Tokenizer::load(folder);
    chat_template_ = ChatTemplate::load(folder, *tokenizer_);
    return {{"size", tokenizer_->size()}, {"has_template", chat_template_.has_value()}};
  }

  // Writing the parts as JSON also proves that each is valid UTF-8.
  Json decode(const std::vector<TokenId>& tokens, bool skip_special_tokens) const {
    Detokenizer detokenizer(tokenizer_.value(), skip_special_tokens);
    Json parts;
    for (const TokenId token : tokens) parts.push_back(detokenizer.push(token));
    parts.push_back(detokenizer.finish());
    return {{"whole", tokenizer_->decode(tokens, skip_special_tokens)}, {"parts", parts}};
  }

  static Json read_sampling(const std::string& folder) {
    const SamplingDefaults defaults = read_sampling_defaults(folder);
    return {{"temperature", or_null(defaults.temperature)},
            {"top_k", or_null(defaults.top_k)},
            {"top_p", or_null(defaults.top_p)},
            {"min_p", or_null(defaults.min_p)},
            {"repetition_penalty", or_null(defaults.repetition_penalty)}};
  }

  Json chat(const Json& request) const {
    const ChatTemplate chosen = request.contains("source")
                                    ? ChatTemplate(request["source"].get<std::string>(), tokenizer_.value())
                                    : chat_template_.value();
    const Prompt prompt = chosen.render(to_conversation(request));
    const char* think_block = prompt.think_block == ThinkBlock::kOpen     ? "open"
                              : prompt.think_block == ThinkBlock::kClosed ? "closed"
                                                                          : "unopened";
    constexpr const char* kKinds[] = {"message", "shared", "question", "turn"};
    Json boundaries = Json::object();
    for (const PromptBoundary& boundary : prompt.boundaries)
      boundaries[kKinds[boundary.kind]].push_back(boundary.position);
    return {{"tokens", prompt.tokens},
            {"text", tokenizer_->decode(prompt.tokens)},
            {"think_block", think_block},
            {"thinks", prompt.thinks},
            {"boundaries", boundaries}};
  }

  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
};

void serve() {
  Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply["result"] = probe.answer(Json::parse(line));
    } catch (const jinja::Raised& error) {
      reply = {{"error", error.what()}, {"kind", "Raised"}};
    } catch (const InvalidRequest& error) {
      reply = {{"error", error.what()}, {"kind", "InvalidRequest"}};
    } catch (const Error& error) {
      reply = {{"error", error.what()}, {"kind", "Error"}};
    }
    std::cout << reply << std::endl;
  }
}

}  // namespace
}  // namespace qwick

int main() {
  std::ios::sync_with_stdio(false);
  spdlog::set_default_logger(spdlog::stderr_color_mt("probe"));
  try {
    qwick::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
