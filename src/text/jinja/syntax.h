#pragma once

// A parsed template.

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace qwick::jinja {

struct Expression {
  enum class Kind {  // and its operands
    kLiteral,
    kVariable,
    kList,         // items
    kTuple,        // items
    kDict,         // keys and values in turn
    kAttribute,    // object
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // function, arguments
    kFilter,       // value, arguments
    kTest,         // value, arguments
    kNot,          // value
    kAnd,          // two or more
    kOr,           // two or more
    kArithmetic,   // two or more, with `operators` between them, from left to right
    kComparison,   // likewise, as in a < b < c
    kConditional,  // condition, if true, if false
    kCapture,      // none: it stands for the text of the enclosing statement's body
  };

  Kind kind = Kind::kLiteral;
  std::vector<Expression> operands;
  std::string name;  // of the variable, attribute, filter or test
  Value literal;
  std::vector<Operator> operators;
  std::vector<std::string> keywords;  // the names of the last few arguments
  int depth = 1;
};

struct Statement;
using Block = std::vector<Statement>;

// What `set` and `for` assign to.
struct Target {
  std::vector<std::string> names;  // several unpack a sequence
  std::string attribute;           // for `set space.attribute`
};

struct Statement {
  enum class Kind {  // its expressions; its blocks
    kPrint,          // value; the body that the value captures, if any
    kSet,            // value; likewise
    kIf,             // conditions; a branch for each, then perhaps the else branch
    kFor,            // items, then perhaps a condition; the body, then perhaps the else branch
    kMacro,          // the parameters' defaults; the body
    kBreak,
    kContinue,
  };

  Kind kind;
  int line = 0;
  Target target;  // a macro's name comes first, then its parameters
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

// Throws Error, naming the line, for bad or unsupported syntax.
Block parse(std::string_view source);

}  // namespace qwick::jinja
