// POST /v1/chat/completions.

#include <limits>

#include "engine/stop_matcher.h"
#include "server/chat_request.h"
#include "server/openai_format.h"
#include "server/routes.h"

namespace qwick {
namespace {

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const ServedModel& model, const ReplyOptions& options, const std::vector<Request>& requests,
             Prompt prompt, std::span<const std::string> stop_strings)
      : OpenAiFormat("chatcmpl", options.streams ? "chat.completion.chunk" : "chat.completion", model,
                     options, requests),
        prompt_(std::move(prompt.tokens)),
        readers_(requests.front().num_choices, {ReplyParser(prompt.think_block), StopMatcher(stop_strings)}) {
  }

  bool add(Output output, const Usage& usage, std::string& events) override {
    Unsent& unsent = keep(output);
    // The role waits for the first token, since clients take any chunk for the start of the reply.
    if (options_.streams && unsent.is_first) send_role(output.choice, unsent, usage, events);
    const Finish finish = read_text(output, unsent);
    if (options_.streams && has_news(unsent)) send_chunk(output.choice, usage, events);
    if (finish == Finish::kNone) return false;
    unsent.finish = finish;
    if (options_.streams) send_chunk(output.choice, usage, events);
    return true;
  }

 private:
  struct Reader {
    ReplyParser parser;
    StopMatcher stops;  // sees the content alone
  };

  static bool has_news(const Unsent& unsent) {
    return !unsent.reasoning.empty() || !unsent.text.empty() || !unsent.tokens.empty() ||
           !unsent.logprobs.empty();
  }

  void send_role(int index, Unsent& unsent, const Usage& usage, std::string& events) {
    auto tokens = std::exchange(unsent.tokens, {});
    auto logprobs = std::exchange(unsent.logprobs, {});
    send_chunk(index, usage, events);
    unsent.tokens = std::move(tokens);
    unsent.logprobs = std::move(logprobs);
  }

  Finish read_text(const Output& output, Unsent& unsent) {
    Reader& reader = readers_[output.choice];
    const auto sort = [&](const std::vector<ReplyEvent>& parsed) {
      for (const ReplyEvent& event : parsed) {
        if (event.kind == ReplyEvent::Kind::kReasoning) unsent.reasoning += event.text;
        if (event.kind == ReplyEvent::Kind::kContent) unsent.text += reader.stops.push(event.text);
      }
    };
    sort(reader.parser.push(output.text));
    if (output.finish != Finish::kNone) sort(reader.parser.finish());
    if (const std::string* stop = reader.stops.match()) {
      if (options_.keeps_stop_string) unsent.text += *stop;
      return Finish::kStopString;
    }
    if (output.finish != Finish::kNone) unsent.text += reader.stops.flush();
    return output.finish;
  }

  void write_choice(JsonWriter& json, int /*index*/, const Unsent& unsent) override {
    json.key(options_.streams ? "delta" : "message").begin_object();
    if (unsent.is_first) json.key("role").string("assistant");
    if (unsent.is_first || !unsent.text.empty()) json.key("content").string(unsent.text);
    if (!options_.streams || !unsent.reasoning.empty()) {
      // Clients differ in which of the two they read.
      json.key("reasoning").string_or_null(unsent.reasoning);
      json.key("reasoning_content").string_or_null(unsent.reasoning);
    }
    json.end_object().key("logprobs");
    if (unsent.logprobs.empty()) {
      json.null();
      return;
    }
    json.begin_object().key("content").begin_array();
    for (const TokenResult& result : unsent.logprobs) write_token(json, result);
    json.end_array().end_object();
  }

  void write_beside_choices(JsonWriter& json, const Unsent& first) override {
    write_prompt_members(json, prompt_, first);
  }

  void write_token(JsonWriter& json, const TokenResult& result) const {
    write_token_members(json.begin_object(), result.token, result.logprob);
    json.key("top_logprobs").begin_array();
    for (int i = 0; i < num_top_logprobs_.value_or(0); ++i) {
      write_token_members(json.begin_object(), result.top_tokens[i], result.top_logprobs[i]);
      json.end_object();
    }
    json.end_array().end_object();
  }

  void write_token_members(JsonWriter& json, TokenId token, float logprob) const {
    json.key("token").string(spelling_(token));
    write_logprob(json.key("logprob"), logprob);
    json.key("bytes").begin_array();
    for (const unsigned char byte : spelling_.bytes(token)) json.integer(byte);
    json.end_array();
  }

  const std::vector<TokenId> prompt_;
  std::vector<Reader> readers_;  // for each choice
};

void reject_tools_and_media(const Field& body) {
  reject_unsupported(body, {"functions", "audio", "web_search_options", "echo"});
  const Field choice = body["tool_choice"];
  const std::string mode = choice.is_object() ? "named" : choice.string_or("auto");
  if (body["tools"].size() > 0 && mode != "none") {
    body["tools"].reject("is not supported: the model cannot be offered tools, so leave them out");
  }
  if (mode != "auto" && mode != "none") choice.reject("is not supported, other than as 'auto' or 'none'");
  const Field modalities = body["modalities"];
  for (size_t i = 0; i < modalities.size(); ++i) {
    if (modalities.at(i).string() != "text")
      modalities.reject("is not supported, other than with 'text' alone");
  }
}

}  // namespace

ApiJob prepare_chat_completion(const Field& body, const ServedModel& model) {
  const ChatTemplate& chat_template = model.require_chat_template();
  reject_tools_and_media(body);
  const ReplyOptions options = read_reply_options(body);

  Request request = read_sampling_request(body, model);
  for (const Field& limit : {body["max_tokens"], body["max_completion_tokens"]}) {
    if (limit) request.max_tokens = limit.integer(1, std::numeric_limits<int>::max());
  }
  const int num_top_logprobs = read_num_top_logprobs(body["top_logprobs"]).value_or(0);
  if (body["logprobs"].boolean_or(false)) {
    request.num_top_logprobs = num_top_logprobs;
  } else if (num_top_logprobs > 0) {
    body["top_logprobs"].reject("needs 'logprobs' to be true");
  }
  request.num_top_prompt_logprobs = options.num_top_prompt_logprobs;
  // The engine would match these inside the reasoning too.
  const std::vector<std::string> stop_strings = std::exchange(request.stop_strings, {});

  Prompt prompt = chat_template.render(read_conversation(body));
  request.prompt = prompt.tokens;
  ApiJob job{.streams = options.streams,
             .format_may_stop = !stop_strings.empty(),
             .repeats_prompt = options.returns_token_ids || options.num_top_prompt_logprobs};
  job.requests.push_back(std::move(request));
  check_requests(job.requests, body["messages"], model);
  job.format = std::make_unique<ChatFormat>(model, options, job.requests, std::move(prompt), stop_strings);
  return job;
}

}  // namespace qwick
