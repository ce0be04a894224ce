#pragma once

// xgrammar passes over much of JSON Schema in silence: whatever stands beside $ref or anyOf, most of allOf,
// and several keywords. This rewrites a schema into the part that it enforces.

#include <string>

#include "text/jinja/value.h"

namespace qwick {

// The most bytes in the text of a grammar, and so of a schema.
constexpr size_t kMaxGrammarBytes = size_t{4} << 20;

struct SchemaRules {
  std::string subject;            // for messages, such as "the schema of tool 'read'"
  bool is_strict = false;         // what cannot be enforced is refused, and not just left out
  bool has_bare_strings = false;  // their keywords stay as they are, since no JSON will quote them
};

// References start from `root`. Each schema in the result is empty, or one of $ref, enum and anyOf alone, or
// a single type with its keywords; the outermost has the $defs. Throws InvalidRequest.
jinja::Value simplify_schema(const jinja::Value& schema, const jinja::Value& root, const SchemaRules& rules);

std::string to_json_text(const jinja::Value& value);

}  // namespace qwick
