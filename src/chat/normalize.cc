#include "chat/normalize.h"

#include <algorithm>
#include <map>
#include <utility>

#include "chat/reply_parser.h"

namespace qwick {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_instruction(const Message& message) {
  return message.role == Role::kSystem || message.role == Role::kDeveloper;
}

void append_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

// It differs between conversations, which could then share no tokens at all.
std::string_view drop_billing_header(std::string_view text) {
  if (!text.starts_with("x-anthropic-billing-header:")) return text;
  return text.substr(std::min(text.find_first_not_of('\n', text.find('\n')), text.size()));
}

std::vector<Message> place_instructions(const std::vector<Message>& messages, const TemplateTraits& traits) {
  std::vector<Message> result;
  std::string reminders;  // those that follow an assistant's turn, and wait for the next
  const auto add_turn_for_reminders = [&] {
    // A question would make the template drop earlier reasoning.
    if (!reminders.empty())
      result.push_back({traits.has_tool_responses ? Role::kTool : Role::kUser, reminders});
    reminders.clear();
  };
  for (const Message& message : messages) {
    if (!is_instruction(message)) {
      if (message.role == Role::kAssistant) add_turn_for_reminders();
      result.push_back(message);
      if (reminders.empty()) continue;
      append_paragraph(reminders, message.text);
      for (Attachment& attachment : result.back().attachments)
        attachment.offset += reminders.size() - message.text.size();
      result.back().text = std::exchange(reminders, {});
    } else if (result.empty() || result.back().role == Role::kSystem) {
      const std::string_view text = drop_billing_header(message.text);
      if (text.empty() && !message.text.empty()) continue;
      if (result.empty()) result.push_back({Role::kSystem});
      append_paragraph(result.back().text, text);
    } else if (!message.text.empty()) {
      append_paragraph(result.back().role == Role::kAssistant ? reminders : result.back().text,
                       "<system-reminder>\n" + message.text + "\n</system-reminder>");
    }
  }
  add_turn_for_reminders();
  return result;
}

std::string_view strip_newlines(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
  return text.substr(0, text.find_last_not_of('\n') + 1);
}

// Where the prompt opened the block, a client may have only the closing tag, which then starts a line.
void extract_reasoning(Message& message) {
  const std::string_view text = message.text;
  const size_t closer = text.find(kThinkCloser);
  if (closer == kNowhere) return;
  std::string_view reasoning = strip_newlines(text.substr(0, closer));
  if (reasoning.starts_with(kThinkOpener)) {
    reasoning = strip_newlines(reasoning.substr(kThinkOpener.size()));
  } else if (!message.reasoning.empty() || (closer != 0 && text[closer - 1] != '\n')) {
    return;
  }
  if (message.reasoning.empty()) message.reasoning = reasoning;
  message.text.erase(0, text.find_first_not_of('\n', closer + kThinkCloser.size()));
}

// Calls await their results, and reasoning its answer. Anything else is a whole reply, unless calls follow.
bool continues_reply(const Message& last, const Message& next) {
  if (last.role != Role::kAssistant || next.role != Role::kAssistant) return false;
  if (!last.tool_calls.empty() || (last.text.empty() && !last.reasoning.empty())) return true;
  return next.text.empty() && next.reasoning.empty() && !next.tool_calls.empty();
}

std::vector<Message> merge_replies(std::vector<Message> messages) {
  std::vector<Message> result;
  for (Message& message : messages) {
    if (result.empty() || !continues_reply(result.back(), message)) {
      result.push_back(std::move(message));
      continue;
    }
    append_paragraph(result.back().reasoning, message.reasoning);
    append_paragraph(result.back().text, message.text);
    for (ToolCall& call : message.tool_calls) result.back().tool_calls.push_back(std::move(call));
  }
  return result;
}

// Results whose id matches no call come last, in the order that they had.
void order_results(std::vector<Message>& messages) {
  for (auto reply = messages.begin(); reply != messages.end(); ++reply) {
    if (reply->tool_calls.empty() || reply->role != Role::kAssistant) continue;
    std::map<std::string_view, size_t> positions;
    for (const ToolCall& call : reply->tool_calls) positions.try_emplace(call.id, positions.size());
    if (positions.size() != reply->tool_calls.size()) continue;  // the ids repeat, so they say nothing
    const auto end =
        std::find_if(reply + 1, messages.end(), [](const Message& next) { return next.role != Role::kTool; });
    const auto position_of = [&](const Message& result) {
      const auto found = positions.find(result.tool_call_id);
      return found == positions.end() ? positions.size() : found->second;
    };
    std::stable_sort(reply + 1, end, [&](const Message& left, const Message& right) {
      return position_of(left) < position_of(right);
    });
  }
}

TemplateFamily find_family(std::string_view source) {
  const auto has = [&](std::string_view text) { return source.find(text) != kNowhere; };
  if (!has("<tool_call>")) return TemplateFamily::kOther;
  if (!has("<function=")) {
    if (has("enable_thinking")) return TemplateFamily::kQwen3;
    return has(kThinkOpener) ? TemplateFamily::kQwq : TemplateFamily::kOther;
  }
  if (!has(kThinkOpener)) return TemplateFamily::kCoder;
  if (has("reasoning_effort")) return TemplateFamily::kQwen38;
  return has("preserve_thinking") ? TemplateFamily::kQwen36 : TemplateFamily::kQwen35;
}

}  // namespace

TemplateTraits::TemplateTraits(std::string_view source)
    : has_thinking(source.find(kThinkCloser) != kNowhere),
      has_tool_responses(source.find("<tool_response>") != kNowhere),
      takes_raw_arguments(source.find("arguments is string") != kNowhere),
      has_thinking_switch(source.find("enable_thinking") != kNowhere),
      has_three_efforts(source.find("('xhigh', 'medium', 'low')") != kNowhere),
      call_format(source.find("<function=") != kNowhere ? CallFormat::kXml : CallFormat::kHermes),
      family(find_family(source)) {}

std::vector<Message> normalize(const std::vector<Message>& messages, const TemplateTraits& traits) {
  std::vector<Message> result = place_instructions(messages, traits);
  for (Message& message : result) {
    if (traits.has_thinking && message.role == Role::kAssistant) extract_reasoning(message);
  }
  result = merge_replies(std::move(result));
  order_results(result);
  return result;
}

}  // namespace qwick
