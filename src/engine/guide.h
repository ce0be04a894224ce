#pragma once

// What limits a reply's tokens: its think block, with the budget, and then its grammar.

#include <optional>
#include <span>

#include "engine/grammar.h"
#include "engine/request.h"

namespace qwick {

// Follows one reply. Its methods throw if the grammar fails, which is that reply's failure alone.
class Guide {
 public:
  // The arguments must outlive the guide. The request's grammar must be ready by the first masks.
  Guide(const Request& request, const Tokenizer& tokenizer, std::span<const TokenId> end_tokens,
        int vocab_size);

  // Whether any of the next `num_tokens` draws may need a mask, whatever they turn out to be.
  bool may_mask(int num_tokens) const;

  // Adds the masks that are needed by the next draw, which is `first_logit_row`, and by one after each draft.
  void add_masks(std::span<const TokenId> drafts, int first_logit_row, TokenMasks& masks);

  // Moves past a token that was drawn. Returns it, or </think> if that must take its place.
  TokenId take(TokenId token);

 private:
  enum class Phase {
    kUnopened,
    kThinking,
    kEndingLine,   // the budget leaves room for the newline that the model expects before </think>
    kClosing,      // the next token is </think>
    kAnswerIsDue,  // the block was closed by force, so the reply may not end before it has said something
    kAnswering,
    kFree,
  };

  // All but the cursor, so that drafts can be tried on a copy.
  struct Place {
    Phase phase = Phase::kFree;
    int num_tokens = 0;
    std::string tail;  // the thinking's last few bytes
    bool ends_in_call = false;
  };

  GrammarCursor& cursor();
  bool is_end(TokenId token) const;
  Phase thinking_phase(int num_tokens) const;
  bool follows_grammar(const Place& place) const;
  bool needs_mask(const Place& place) const;
  bool fill_mask(const Place& place, std::span<uint32_t> mask);
  bool advance(Place& place, TokenId token);
  bool think(Place& place, TokenId token) const;

  const Request* request_;
  const Tokenizer* tokenizer_;
  std::span<const TokenId> end_tokens_;
  int vocab_size_;
  TokenId opener_ = 0;
  TokenId closer_ = 0;
  TokenId newline_ = 0;
  const Grammar* grammar_;
  std::optional<GrammarCursor> cursor_;
  double overrun_seconds_ = 0;
  Place place_;
};

// Whether the request has anything for a guide to do. Throws InvalidRequest if the tokenizer, which may be
// null, cannot serve what it asks for.
bool needs_guide(const Request& request, const Tokenizer* tokenizer);

}  // namespace qwick
