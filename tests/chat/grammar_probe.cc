// Lets the Python tests run a conversation's grammar as the engine does, with the tiny model's vocabulary.
// Each line of input is a JSON request, and each line of output holds its "result" or its "error".

#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "base/json.h"
#include "chat/chat_template.h"
#include "engine/grammar.h"
#include "text/unicode.h"

namespace qwick {
namespace {

Conversation to_conversation(const Json& request) {
  using Kind = OutputFormat::Kind;
  Conversation conversation{.messages = {{.text = "Q"}},
                            .allows_parallel_calls = request.value("parallel", true),
                            .thinks = request.value("thinks", false)};
  for (const Json& tool : request.value("tools", Json::array())) conversation.tools.push_back(tool.dump());
  conversation.chosen_tool = request.value("tool_choice", "auto");
  conversation.tool_choice = conversation.chosen_tool == "auto"       ? ToolChoice::kAuto
                             : conversation.chosen_tool == "none"     ? ToolChoice::kNone
                             : conversation.chosen_tool == "required" ? ToolChoice::kRequired
                                                                      : ToolChoice::kNamed;
  OutputFormat& format = conversation.output_format;
  if (request.contains("json_object")) format = {Kind::kJsonObject};
  if (request.contains("schema")) format = {Kind::kJsonSchema, request["schema"].dump()};
  if (request.contains("regex")) format = {Kind::kRegex, request["regex"]};
  if (request.contains("grammar")) format = {Kind::kGrammar, request["grammar"]};
  if (request.contains("choices")) format = {Kind::kChoice, "", request["choices"]};
  format.is_strict = request.value("strict", true);
  return conversation;
}

class Probe {
 public:
  // For each of "texts", its parsed form if the grammar allows it. Then come "walks" random replies.
  Json answer(const Json& request) {
    const ChatTemplate chat(request.at("source").get<std::string>(), tokenizer_);
    const Prompt prompt = chat.render(to_conversation(request));
    if (prompt.grammar.empty()) return nullptr;
    const auto grammar = compiler_.read(prompt.grammar);
    while (!is_ready(*grammar)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    Json replies = Json::array();
    for (const std::string text : request.value("texts", Json::array())) {
      GrammarCursor cursor(*grammar);
      replies.push_back(try_text(cursor, text) && allows(cursor, end_) ? parse(prompt, text) : Json());
    }
    const auto pieces = request.value("pieces", std::vector<std::string>());
    for (int i = 0; i < request.value("walks", 0); ++i) {
      if (const auto text = walk(*grammar, pieces)) replies.push_back(parse(prompt, *text));
    }
    return replies;
  }

 private:
  bool allows(GrammarCursor& cursor, TokenId token) {
    cursor.fill_mask(mask_);
    return is_set(token);
  }

  bool is_set(TokenId token) const { return (mask_[token / 32] >> token % 32 & 1) != 0; }

  bool try_text(GrammarCursor& cursor, const std::string& text) {
    int count = 0;
    for (const TokenId token : tokenizer_.encode(text)) {
      if (!cursor.advance(token)) {
        cursor.roll_back(count);
        return false;
      }
      ++count;
    }
    return true;
  }

  // Mostly `pieces`, and now and then any allowed token of whole characters. None if it does not end soon.
  std::optional<std::string> walk(const Grammar& grammar, const std::vector<std::string>& pieces) {
    GrammarCursor cursor(grammar);
    std::vector<TokenId> tokens;
    for (int step = 0; step < 2000; ++step) {
      if (random_() % 8 != 0) {
        const std::string& piece = pieces.at(random_() % pieces.size());
        if (try_text(cursor, piece)) std::ranges::copy(tokenizer_.encode(piece), std::back_inserter(tokens));
        continue;
      }
      const bool may_end = allows(cursor, end_);
      std::vector<TokenId> allowed;
      for (TokenId token = 0; token < tokenizer_.size(); ++token) {
        if (token != end_ && is_set(token) &&
            find_invalid_utf8(tokenizer_.token_bytes(token)) == std::string::npos)
          allowed.push_back(token);
      }
      if (may_end && (allowed.empty() || random_() % 3 == 0)) return tokenizer_.decode(tokens);
      if (std::ranges::count(mask_, 0) == std::ssize(mask_))
        throw Error("the grammar has a dead end after: {}", tokenizer_.decode(tokens));
      if (allowed.empty()) continue;
      tokens.push_back(allowed[random_() % allowed.size()]);
      if (!cursor.advance(tokens.back())) throw Error("the grammar refuses a token of its own mask");
    }
    return std::nullopt;
  }

  static Json parse(const Prompt& prompt, const std::string& text) {
    ReplyParser parser(prompt.thinks ? ThinkBlock::kOpen : prompt.think_block, prompt.rules);
    std::vector<ReplyEvent> events = parser.push(prompt.thinks ? "</think>" + text : text);
    std::ranges::copy(parser.finish(), std::back_inserter(events));
    std::string content;
    std::vector<std::array<std::string, 2>> calls;
    for (const ReplyEvent& event : events) {
      if (event.kind == ReplyEvent::Kind::kContent) content += event.text;
      if (event.kind == ReplyEvent::Kind::kCallStart) calls.push_back({event.text, ""});
      if (event.kind == ReplyEvent::Kind::kArguments) calls.back()[1] += event.text;
      if (event.kind == ReplyEvent::Kind::kCallDropped) calls.pop_back();
    }
    return {{"text", text}, {"content", content}, {"calls", calls}};
  }

  const Tokenizer tokenizer_ = Tokenizer::load("tiny-model/model");
  const TokenId end_ = tokenizer_.find_added_token("<|im_end|>").value();
  std::vector<uint32_t> mask_ = std::vector<uint32_t>((tokenizer_.size() + 31) / 32);
  std::mt19937 random_{1};
  GrammarCompiler compiler_{tokenizer_, {end_}, tokenizer_.size(), [] {}};
};

void serve() {
  Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply["result"] = probe.answer(Json::parse(line));
    } catch (const InvalidRequest& error) {
      reply = {{"error", error.what()}, {"kind", "InvalidRequest"}};
    } catch (const Error& error) {
      reply = {{"error", error.what()}, {"kind", "Error"}};
    }
    std::cout << reply.dump(-1, ' ', false, Json::error_handler_t::replace) << std::endl;
  }
}

}  // namespace
}  // namespace qwick

int main() {
  try {
    qwick::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
