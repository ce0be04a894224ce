#pragma once

// The part of Jinja that chat templates use, set up as transformers sets up Jinja2: trim_blocks,
// lstrip_blocks, break and continue, generation tags, its own tojson, raise_exception and strftime_now. A
// template reaches nothing but its variables.

#include <memory>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/jinja/value.h"

namespace qwick::jinja {

// The template called raise_exception, with this message.
class Raised : public Error {
 public:
  using Error::Error;
};

// What a rendering gets whatever its variables. Each grows in proportion to their size.
struct Limits {
  size_t steps = size_t{1} << 23;
  size_t text_bytes = size_t{4} << 20;
};

// Any number of threads may use one at once.
class Template {
 public:
  // Throws Error, naming the line, for bad or unsupported syntax.
  explicit Template(std::string_view source);

  // The output keeps the marks of the variables' strings. Throws Raised, or else Error, naming the line.
  MarkedText render(const Dict& variables, const Limits& limits = {}) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace qwick::jinja
