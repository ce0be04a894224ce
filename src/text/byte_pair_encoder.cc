#include "text/byte_pair_encoder.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/error.h"
#include "text/unicode.h"

namespace qwick {
namespace {

// Merging takes 32 bytes of memory for each byte of a piece.
constexpr size_t kMaxPieceBytes = size_t{4} << 20;

// In the byte-level alphabet a printable byte stands for itself, and the 68 others follow from U+0100 on.
constexpr auto kByteOfLetter = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  int next_letter = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[is_printable ? byte : next_letter++] = byte;
  }
  return bytes;
}();

// Returns false, with part of it appended, if the entry is not in the alphabet.
bool append_bytes_of(std::string_view entry, std::string& bytes) {
  while (!entry.empty()) {
    const Character letter = first_character(entry);
    if (letter.code >= kByteOfLetter.size() || kByteOfLetter[letter.code] < 0) return false;
    bytes += static_cast<char>(kByteOfLetter[letter.code]);
    entry.remove_prefix(letter.size);
  }
  return true;
}

uint64_t pair_of(uint32_t first, uint32_t second) { return uint64_t{first} << 32 | second; }

}  // namespace

BytePairEncoder::BytePairEncoder(const TokenizerSpec& spec) {
  add_tokens(spec);
  add_merges(spec);
  for (int byte = 0; byte < 256; ++byte) {
    const TokenId token = token_slots_[token_slot(std::string(1, static_cast<char>(byte)))];
    byte_tokens_[byte] = token != kNoToken && is_special_[token] ? kNoToken : token;
  }
  is_whole_ = std::vector<std::atomic<bool>>(size());
  for (TokenId token = 0; token < size(); ++token) {
    is_whole_[token].store(spec.ignores_merges && !is_special_[token], std::memory_order_relaxed);
  }
}

void BytePairEncoder::add_tokens(const TokenizerSpec& spec) {
  std::vector<const AddedToken*> added(spec.vocabulary.size());
  for (const AddedToken& token : spec.added_tokens) {
    added.resize(std::max<size_t>(added.size(), token.id + 1));
    if (added[token.id] != nullptr) throw Error("two added tokens have the id {}", token.id);
    added[token.id] = &token;
  }
  token_slots_.assign(std::bit_ceil(2 * added.size() + 1), kNoToken);
  offsets_.push_back(0);
  std::string decoded;
  for (size_t id = 0; id < added.size(); ++id) {
    const std::string_view entry = id < spec.vocabulary.size() ? spec.vocabulary[id] : std::string_view();
    if (added[id] != nullptr && !entry.empty() && entry != added[id]->text) {
      throw Error("the id {} belongs to both '{}' and the added token '{}'", id, entry, added[id]->text);
    }
    decoded.clear();
    const bool is_encodable = !entry.empty() && append_bytes_of(entry, decoded);
    bytes_ += is_encodable ? decoded : added[id] != nullptr ? added[id]->text : entry;
    offsets_.push_back(bytes_.size());
    is_special_.push_back(added[id] != nullptr && added[id]->is_special);
    if (is_encodable) token_slots_[token_slot(decoded)] = static_cast<TokenId>(id);
  }
}

void BytePairEncoder::add_merges(const TokenizerSpec& spec) {
  merge_slots_.resize(std::bit_ceil(2 * spec.merges.size() + 1));
  std::string joined;
  for (uint32_t rank = 0; rank < spec.merges.size(); ++rank) {
    const auto& [left_entry, right_entry] = spec.merges[rank];
    joined.clear();
    bool is_encodable = append_bytes_of(left_entry, joined);
    const size_t cut = joined.size();
    is_encodable = is_encodable && append_bytes_of(right_entry, joined);
    const TokenId left = token_slots_[token_slot(std::string_view(joined).substr(0, cut))];
    const TokenId right = token_slots_[token_slot(std::string_view(joined).substr(cut))];
    const TokenId result = token_slots_[token_slot(joined)];
    if (!is_encodable || left == kNoToken || right == kNoToken || result == kNoToken) {
      throw Error("the merge of '{}' and '{}' uses a token that is not in the vocabulary", left_entry,
                  right_entry);
    }
    if (!is_special_[result]) merge_slots_[merge_slot(left, right)] = {pair_of(left, right), rank, result};
  }
}

size_t BytePairEncoder::token_slot(std::string_view text) const {
  const size_t mask = token_slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(text) & mask;
  while (token_slots_[slot] != kNoToken && bytes(token_slots_[slot]) != text) slot = (slot + 1) & mask;
  return slot;
}

size_t BytePairEncoder::merge_slot(TokenId left, TokenId right) const {
  const uint64_t pair = pair_of(left, right);
  const size_t mask = merge_slots_.size() - 1;
  size_t slot = (pair * 0x9E3779B97F4A7C15 >> 36) & mask;  // Fibonacci hashing
  while (merge_slots_[slot].pair != kNoPair && merge_slots_[slot].pair != pair) slot = (slot + 1) & mask;
  return slot;
}

void BytePairEncoder::encode(std::string_view piece, Scratch& scratch, std::vector<TokenId>& tokens) const {
  const TokenId whole = token_slots_[token_slot(piece)];
  if (whole != kNoToken && is_whole_[whole].load(std::memory_order_relaxed)) {
    tokens.push_back(whole);
    return;
  }
  const size_t count = tokens.size();
  merge(piece, scratch, tokens);
  if (tokens.size() == count + 1 && tokens.back() == whole) {
    is_whole_[whole].store(true, std::memory_order_relaxed);
  }
}

void BytePairEncoder::merge(std::string_view piece, Scratch& scratch, std::vector<TokenId>& tokens) const {
  if (piece.size() > kMaxPieceBytes) {
    throw InvalidRequest("the text has one word or run of whitespace of over {} MiB", kMaxPieceBytes >> 20);
  }
  auto& symbols = scratch.symbols_;
  symbols.clear();
  for (const unsigned char byte : piece) {
    // SmolLM2 has no token for some bytes, and the reference drops them.
    if (byte_tokens_[byte] == kNoToken) continue;
    const auto position = static_cast<uint32_t>(symbols.size());
    symbols.push_back({.token = byte_tokens_[byte], .previous = position - 1, .next = position + 1});
  }
  const auto end = static_cast<uint32_t>(symbols.size());
  if (end == 0) return;

  const auto look_up = [&](uint32_t position) {
    Scratch::Symbol& symbol = symbols[position];
    if (symbol.next == end) return kNoPair;
    const MergeSlot& slot = merge_slots_[merge_slot(symbol.token, symbols[symbol.next].token)];
    symbol.merged = slot.result;
    return pair_of(slot.rank, position);
  };
  auto& tree = scratch.tree_;
  tree.resize(2 * size_t{end});
  for (uint32_t position = 0; position < end; ++position) tree[end + position] = look_up(position);
  for (size_t node = end - 1; node >= 1; --node) tree[node] = std::min(tree[2 * node], tree[2 * node + 1]);
  const auto update = [&](uint32_t position, uint64_t best) {
    for (size_t node = end + position; node >= 1; node /= 2) {
      tree[node] = best;
      best = std::min(best, tree[node ^ 1]);
    }
  };

  while (tree[1] >> 32 != kNoMerge) {
    const auto position = static_cast<uint32_t>(tree[1]);
    Scratch::Symbol& symbol = symbols[position];
    update(symbol.next, kNoPair);
    symbol.token = symbol.merged;
    symbol.next = symbols[symbol.next].next;
    if (symbol.next != end) symbols[symbol.next].previous = position;
    if (position != 0) update(symbol.previous, look_up(symbol.previous));
    update(position, look_up(position));
  }
  for (uint32_t position = 0; position != end; position = symbols[position].next) {
    tokens.push_back(symbols[position].token);
  }
}

}  // namespace qwick
