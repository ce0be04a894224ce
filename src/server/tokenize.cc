// POST /tokenize and /detokenize, in vLLM's shapes.

#include "server/chat_request.h"
#include "server/json_writer.h"
#include "server/openai_request.h"
#include "server/routes.h"
#include "server/token_spelling.h"

namespace qwick {

Conversation read_conversation_if_any(const Field& body) {
  return body["messages"] ? read_conversation(body) : Conversation();
}

std::string tokenize(Post&& post, const ServedModel& model) {
  const Field& body = post.body;
  const Tokenizer& tokenizer = model.require_tokenizer();
  if (body["messages"] && body["prompt"]) body["prompt"].reject("cannot be given together with 'messages'");
  const std::vector<TokenId> tokens =
      body["messages"]
          ? model.render(std::move(post.conversation)).tokens
          : tokenizer.encode(body["prompt"].string(), body["add_special_tokens"].boolean_or(true));
  std::string reply;
  JsonWriter json(reply);
  json.begin_object().key("count").integer(std::ssize(tokens));
  json.key("max_model_len").integer(model.engine->max_length()).key("tokens").integers(tokens);
  if (body["return_token_strs"].boolean_or(false)) {
    const TokenSpelling spelling(&tokenizer, false);
    json.key("token_strs").begin_array();
    for (const TokenId token : tokens) json.string(spelling(token));
    json.end_array();
  }
  json.end_object();
  return reply;
}

std::string detokenize(Post&& post, const ServedModel& model) {
  const Field& body = post.body;
  const Tokenizer& tokenizer = model.require_tokenizer();
  const Field tokens = body["tokens"];
  if (!tokens) tokens.reject_type("an array of token ids");
  std::string reply;
  JsonWriter(reply)
      .begin_object()
      .key("prompt")
      .string(tokenizer.decode(read_token_ids(tokens, model)))
      .end_object();
  return reply;
}

}  // namespace qwick
