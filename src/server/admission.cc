#include "server/admission.h"

#include "server/api_error.h"

namespace qwick {

void Admission::check_room() const {
  if (places_.is_full()) refuse_for_places();
  if (tokens_.is_full()) refuse_for_tokens();
}

Ticket Admission::admit(Quota::Share body_bytes) const {
  Ticket ticket{Quota::Share(places_), Quota::Share(tokens_), std::move(body_bytes)};
  if (!ticket.places.try_add(1)) refuse_for_places();
  return ticket;
}

void Admission::add_files(const Conversation& conversation, Ticket& ticket) {
  int64_t file_bytes = 0;
  for (const Message& message : conversation.messages) {
    for (const Attachment& attachment : message.attachments)
      file_bytes += attachment.media ? static_cast<int64_t>(attachment.media->file_bytes) : 0;
  }
  // Those that came in the body have been counted with it.
  const int64_t more_bytes = file_bytes - ticket.bytes.amount();
  if (more_bytes > 0 && !ticket.bytes.try_add(more_bytes))
    throw ApiError(503, std::string(kTooManyBytesMessage), "", "held_bytes");
}

void Admission::add_prompts(std::span<const Request> requests, Ticket& ticket) const {
  int64_t num_choices = 0;
  int64_t num_tokens = 0;
  for (const Request& request : requests) {
    num_choices += request.num_choices;
    num_tokens += std::ssize(request.prompt);
  }
  if (num_choices > 1 && !ticket.places.try_add(num_choices - 1)) refuse_for_places();
  if (!ticket.tokens.try_add(num_tokens)) refuse_for_tokens();
}

void Admission::refuse_for_places() const {
  throw ApiError(503,
                 fmt::format("the server is busy: it has the {} requests that --max-num-queued-reqs allows",
                             places_.limit()),
                 "", std::string(kTooManyRequests));
}

void Admission::refuse_for_tokens() const {
  throw ApiError(
      503,
      fmt::format(
          "the server is busy: its queue has the {} prompt tokens that --max-num-queued-tokens allows",
          tokens_.limit()),
      "", std::string(kTooManyTokens));
}

}  // namespace qwick
