#include "cache/prefix_tree.h"

#include <algorithm>

namespace qwick {

int common_length(std::span<const TokenId> first, std::span<const TokenId> second) {
  // Whole blocks go through memcmp, which is several times quicker than a search.
  constexpr size_t kBlock = 256;
  const size_t size = std::min(first.size(), second.size());
  size_t length = 0;
  while (length + kBlock <= size && std::equal(&first[length], &first[length] + kBlock, &second[length])) {
    length += kBlock;
  }
  while (length < size && first[length] == second[length]) ++length;
  return static_cast<int>(length);
}

PrefixTree::Match PrefixTree::match(std::span<const TokenId> tokens, CacheOwner owner) {
  const auto root = roots_.find(owner);
  Match match{root != roots_.end() ? &root->second : &empty_root_, 0};
  while (match.length == match.node->end() && match.length < std::ssize(tokens)) {
    const auto child = match.node->children.find(tokens[match.length]);
    if (child == match.node->children.end()) break;
    match.node = child->second;
    match.length += common_length(match.node->tokens, tokens.subspan(match.length));
  }
  return match;
}

PrefixNode& PrefixTree::insert(std::span<const TokenId> tokens, std::span<const int32_t> pages,
                               CacheOwner owner) {
  roots_[owner].owner = owner;
  auto [last, length] = match(tokens, owner);
  if (length < last->end()) last = &split(*last, length);
  if (length < std::ssize(tokens)) last = &add_child(*last, tokens.subspan(length));
  for (PrefixNode* node = last; node->parent != nullptr; node = node->parent) {
    const auto own = pages.first(pages_for(node->end())).subspan(node->first_page());
    if (node->has_host_pages || !std::ranges::equal(own, node->pages)) replace_pages(*node, own, false);
  }
  return *last;
}

void PrefixTree::prune(PrefixNode& node) {
  PrefixNode* last = &node;
  while (last->parent != nullptr && !last->snapshot && last->children.empty()) {
    PrefixNode* parent = last->parent;
    replace_pages(*last, {}, false);
    parent->children.erase(last->tokens.front());
    nodes_.erase(last->self);
    last = parent;
  }
  if (last->parent == nullptr) {
    if (last->children.empty()) roots_.erase(CacheOwner{last->owner});
  } else if (!last->snapshot && last->children.size() == 1) {
    merge_into_child(*last);
  }
}

void PrefixTree::replace_pages(PrefixNode& node, std::span<const int32_t> pages, bool are_on_host) {
  for (const int32_t page : pages) (are_on_host ? host_pages_ : device_pages_).share(page);
  // Last page first, so that the next sequence gets them in the same order.
  for (auto page = node.pages.rbegin(); page != node.pages.rend(); ++page) pool_of(node).give_back(*page);
  node.pages.assign(pages.begin(), pages.end());
  node.has_host_pages = are_on_host;
}

PrefixNode& PrefixTree::add_child(PrefixNode& parent, std::span<const TokenId> tokens) {
  PrefixNode& child = nodes_.emplace_back();
  child.self = std::prev(nodes_.end());
  child.begin = parent.end();
  child.tokens.assign(tokens.begin(), tokens.end());
  child.owner = parent.owner;
  child.parent = &parent;
  parent.children[tokens.front()] = &child;
  return child;
}

// Returns a new node, which has the tokens before `position`.
PrefixNode& PrefixTree::split(PrefixNode& node, int position) {
  PrefixNode& upper = add_child(*node.parent, std::span(node.tokens).first(position - node.begin));
  upper.last_used = node.last_used;
  const std::vector<int32_t> pages = node.pages;
  replace_pages(upper, std::span(pages).first(pages_for(position) - node.first_page()), node.has_host_pages);

  node.tokens = std::vector(node.tokens.begin() + (position - node.begin), node.tokens.end());
  node.begin = position;
  replace_pages(node, std::span(pages).subspan(node.first_page() - upper.first_page()), node.has_host_pages);
  node.parent = &upper;
  upper.children[node.tokens.front()] = &node;
  return upper;
}

void PrefixTree::merge_into_child(PrefixNode& node) {
  PrefixNode& child = *node.children.begin()->second;
  if (child.has_host_pages != node.has_host_pages) return;
  if (child.begin % kPageTokens != 0) {
    pool_of(node).give_back(node.pages.back());
    node.pages.pop_back();
  }
  node.pages.insert(node.pages.end(), child.pages.begin(), child.pages.end());
  node.tokens.insert(node.tokens.end(), child.tokens.begin(), child.tokens.end());
  child.pages = std::move(node.pages);
  child.tokens = std::move(node.tokens);
  child.begin = node.begin;
  child.parent = node.parent;
  child.parent->children[child.tokens.front()] = &child;
  nodes_.erase(node.self);
}

}  // namespace qwick
