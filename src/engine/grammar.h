#pragma once

// Structured output. This file's source is the only one that knows xgrammar.

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/cache_owner.h"
#include "text/tokenizer.h"

namespace xgrammar {
class GrammarMatcher;
}

namespace qwick {

// Far above the grammar of any real set of tools.
constexpr size_t kMaxGrammarTextBytes = size_t{4} << 20;
constexpr size_t kGrammarCacheBytes = size_t{256} << 20;
// So that a slow grammar does not hold up a quick one.
constexpr int kCompilationsAtOnce = 4;

// A grammar that has been read, and that is being compiled or has been.
class Grammar;

// Whether its compiling is over, well or badly. Any thread may ask.
bool is_ready(const Grammar& grammar);

// Compiles grammars for one vocabulary on threads of its own, and keeps those that were used last. Any thread
// may call it.
class GrammarCompiler {
 public:
  // A grammar allows `end_tokens` where it is complete, and no other special token anywhere. `on_ready` is
  // called on a compiler's thread whenever a grammar has become ready.
  GrammarCompiler(const Tokenizer& tokenizer, std::vector<TokenId> end_tokens, int vocab_size,
                  std::function<void()> on_ready, size_t max_cached_bytes = kGrammarCacheBytes);
  // Does not wait for compilations, but `on_ready` is called no more.
  ~GrammarCompiler();
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;

  // Parses the JSON of one of xgrammar's structural tags, and leaves the slow part, which walks the
  // vocabulary, to the background. That stops if nobody holds the result any more. Throws InvalidRequest.
  std::shared_ptr<const Grammar> read(const std::string& text, CacheOwner owner = {});

  size_t cached_bytes() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

// A place in a grammar.
class GrammarCursor {
 public:
  // The grammar must be ready. Throws Error if it could not be compiled.
  explicit GrammarCursor(const Grammar& grammar);
  GrammarCursor(GrammarCursor&&) noexcept;
  GrammarCursor& operator=(GrammarCursor&&) noexcept;
  ~GrammarCursor();

  // Sets the bits of the tokens that may come next, as TokenMasks lays them out. Not after an end token.
  void fill_mask(std::span<uint32_t> mask);
  // Returns false, and stays, for a token that may not come next.
  bool advance(TokenId token);
  void roll_back(int num_tokens);

 private:
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
};

}  // namespace qwick
