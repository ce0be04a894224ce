#include "server/content_fields.h"

#include <fmt/core.h>

#include <limits>

#include "chat/attachment_opener.h"

namespace qwick {
namespace {

constexpr int64_t kMostPixels = int64_t{1} << 50;  // a model's own maximum holds in any case
constexpr int64_t kLowDetailPixels = int64_t{512} * 512;

// What a part that is not text holds, by any API's name for it.
Medium read_medium(const Field& part, std::string_view type) {
  for (size_t i = 0; i < kMediumNames.size(); ++i) {
    if (type.find(kMediumNames[i]) != std::string_view::npos) return static_cast<Medium>(i);
  }
  part.reject(fmt::format("is of type '{:.40}', but only text, images and video are supported", type));
}

std::optional<int64_t> read_pixels(const Field& field) {
  return field ? std::optional(field.integer(1, kMostPixels)) : std::nullopt;
}

// vLLM writes -1 for a rate or a count that is not to be used. In a video's part, the areas are those of
// one frame, as in Qwen's examples.
MediaOptions read_options(const Field& holder, bool is_video_part = false) {
  MediaOptions options{read_pixels(holder["min_pixels"]), read_pixels(holder["max_pixels"])};
  if (const Field fps = holder["fps"]; fps && fps.number(-1, 1000) > 0)
    options.fps = std::stod(fps.json_text());  // as a float it could take one frame too few
  const Field frames = holder[holder["num_frames"] ? "num_frames" : "nframes"];
  if (const int count = frames.integer_or(0, -1, std::numeric_limits<int>::max()); count > 0)
    options.num_frames = count;
  if (holder["detail"].string_or("") == "low" && !options.max_pixels) options.max_pixels = kLowDetailPixels;
  if (is_video_part) {
    options.min_frame_pixels = std::exchange(options.min_pixels, {});
    options.max_frame_pixels = std::exchange(options.max_pixels, {});
    // It counts a pair of frames once.
    if (const auto total = read_pixels(holder["total_pixels"])) options.max_pixels = 2 * *total;
  }
  const Field size = holder["size"];
  // These two are areas, despite their names.
  return with_defaults(options, {read_pixels(size.member_if_object("shortest_edge")),
                                 read_pixels(size.member_if_object("longest_edge"))});
}

// A URL, an object that has one, Anthropic's source or MCP's part.
void add_reference(const Field& field, Attachment& attachment) {
  if (!field.is_object()) return attachment.references.push_back(field.string());
  if (const Field url = field["url"]) return attachment.references.push_back(url.string());
  // A file's kind is judged by its content, so media_type says nothing.
  if (const Field data = field["data"])
    attachment.references.push_back("data:application/octet-stream;base64," + data.string());
}

Attachment read_attachment(const Field& part, Medium medium) {
  Attachment attachment{.medium = medium, .label = part.name()};
  const Field file = part["file"];
  const Field file_data = (file.is_object() ? file : part)["file_data"];
  for (const Medium seen : {Medium::kImage, Medium::kVideo}) {
    if (file_data.is_string() && file_data.string().starts_with(fmt::format("data:{}/", name_of(seen))))
      attachment.medium = seen;
  }
  const bool is_video = attachment.medium == Medium::kVideo;
  if (attachment.medium != Medium::kImage && !is_video) return attachment;
  attachment.options = read_options(part, is_video);
  const std::string_view name = name_of(attachment.medium);
  const std::string url_key = fmt::format("{}_url", name);
  for (const Field& source : {part[url_key], part[name], part["source"], file_data, part}) {
    if (!source) continue;
    attachment.is_frame_list = is_video && source.is_array();
    if (source.is_object())
      attachment.options = with_defaults(read_options(source, is_video), attachment.options);
    if (!attachment.is_frame_list) add_reference(source, attachment);
    for (size_t i = 0; attachment.is_frame_list && i < source.size(); ++i)
      attachment.references.push_back(source.at(i).string());
    break;
  }
  return attachment;
}

// What the block of a document or a search result says about it.
void add_heading(const Field& block, Message& message) {
  for (const Field& field : {block["title"], block["source"], block["context"]}) {
    if (field.is_string()) add_text(field.string(), Joint::kBlocks, message);
  }
}

}  // namespace

void add_text(std::string_view text, Joint joint, Message& message) {
  const auto is_blank = [](char byte) { return byte == ' ' || byte == '\n'; };
  const size_t start = message.attachments.empty() ? 0 : message.attachments.back().offset;
  if (joint == Joint::kBlocks && message.text.size() > start && !text.empty() &&
      !is_blank(message.text.back()) && !is_blank(text.front())) {
    message.text += '\n';
  }
  message.text += text;
}

void add_part(const Field& part, Joint joint, Message& message) {
  if (part.is_string()) return add_text(part.string(), joint, message);
  if (!part.is_object()) part.reject_type("an object");
  const std::string type = part["type"].string();
  if (type == "refusal") return add_text(part["refusal"].string(), joint, message);
  if (type == "text" || type.ends_with("_text")) return add_text(part["text"].string(), joint, message);
  if (type == "search_result") {
    add_heading(part, message);
    return add_content(part["content"], Joint::kBlocks, message);
  }
  if (const Field source = part["source"];
      type == "document" && (source["type"].string_or("") == "text" || source["content"])) {
    add_heading(part, message);
    return add_content(source[source["content"] ? "content" : "data"], Joint::kBlocks, message);
  }
  message.attachments.push_back(read_attachment(part, read_medium(part, type)));
  message.attachments.back().offset = message.text.size();
}

void add_content(const Field& content, Joint joint, Message& message) {
  if (content.is_string()) return add_text(content.string(), joint, message);
  if (content && !content.is_array()) content.reject_type("a string or an array of parts");
  for (size_t i = 0; i < content.size(); ++i) add_part(content.at(i), joint, message);
}

Message read_message(Role role, const Field& content, Joint joint) {
  Message message{role};
  add_content(content, joint, message);
  return message;
}

void add_instructions(Role role, const Field& content, Conversation& conversation) {
  std::vector<Message>& messages = conversation.messages;
  if (!content.is_array()) return messages.push_back(read_message(role, content, Joint::kParts));
  for (size_t i = 0; i < content.size(); ++i)
    add_part(content.at(i), Joint::kParts, messages.emplace_back(Message{role}));
}

bool is_text_starting(const Field& part, std::string_view start) {
  const Field text = part.is_string() ? part : part.member_if_object("text");
  return text.is_string() && text.string().starts_with(start);
}

MediaOptions read_media_kwargs(const Field& processor_kwargs, const Field& io_kwargs, Medium medium) {
  const bool is_image = medium == Medium::kImage;
  MediaOptions options = read_options(processor_kwargs[is_image ? "images_kwargs" : "videos_kwargs"]);
  options = with_defaults(options, read_options(processor_kwargs));
  return with_defaults(options, read_options(io_kwargs[name_of(medium)]));
}

void apply_media_kwargs(const Field& body, Conversation& conversation) {
  const auto read = [&](Medium medium) {
    return read_media_kwargs(body["mm_processor_kwargs"], body["media_io_kwargs"], medium);
  };
  const MediaOptions for_images = read(Medium::kImage);
  const MediaOptions for_videos = read(Medium::kVideo);
  for (Message& message : conversation.messages) {
    for (Attachment& attachment : message.attachments) {
      attachment.options =
          with_defaults(attachment.options, attachment.medium == Medium::kImage ? for_images : for_videos);
    }
  }
}

}  // namespace qwick
