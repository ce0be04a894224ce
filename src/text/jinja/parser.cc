#include <algorithm>
#include <charconv>
#include <initializer_list>

#include "base/error.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace qwick::jinja {
namespace {

// Of blocks and brackets, and of an expression's tree. It bounds the stack of whatever walks them.
constexpr int kMaxDepth = 100;

// These bound the cost of one step.
constexpr size_t kMaxNameBytes = 128;
constexpr size_t kMaxArguments = 128;

using Kind = Expression::Kind;
using Spellings = std::initializer_list<std::pair<std::string_view, Operator>>;

Expression literal(Value value) { return {.literal = std::move(value)}; }

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  Block parse_template() { return parse_block({}); }

 private:
  // Counts one level of nesting while it lives.
  class Level {
   public:
    explicit Level(Parser& parser) : parser_(parser) { parser.check_depth(++parser.depth_); }
    ~Level() { --parser_.depth_; }

   private:
    Parser& parser_;
  };

  // Tokens

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  bool is_at(Token::Kind kind) const { return peek().kind == kind; }

  bool is_at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == word;
  }

  bool accept(std::string_view word) {
    const bool is_there = is_at(word);
    if (is_there) ++position_;
    return is_there;
  }

  [[noreturn]] void fail(std::string_view message) const { throw Error("line {}: {}", peek().line, message); }

  [[noreturn]] void fail_expecting(std::string_view expected) const {
    fail(is_at(Token::Kind::kEnd) ? fmt::format("expected {}, but the template ends", expected)
                                  : fmt::format("expected {}, but found '{}'", expected, peek().text));
  }

  void check_depth(int depth) const {
    if (depth > kMaxDepth) fail(fmt::format("it is nested over {} deep", kMaxDepth));
  }

  void expect(std::string_view word) {
    if (!accept(word)) fail_expecting(fmt::format("'{}'", word));
  }

  std::string expect_name() {
    if (!is_at(Token::Kind::kName)) fail_expecting("a name");
    if (peek().text.size() > kMaxNameBytes) fail(fmt::format("a name is over {} bytes", kMaxNameBytes));
    return tokens_[position_++].text;
  }

  void expect_tag_end() {
    if (!is_at(Token::Kind::kTagEnd)) fail_expecting("the end of the tag");
    ++position_;
  }

  // Calls `parse_item` for each item up to `closer`, and returns whether there was a comma.
  template <typename ParseItem>
  bool parse_items(std::string_view closer, ParseItem parse_item) {
    bool has_comma = false;
    while (!is_at(closer)) {
      parse_item();
      if (!accept(",")) break;
      has_comma = true;
    }
    expect(closer);
    return has_comma;
  }

  // Statements

  // Stops at the name of a tag among `enders`, the last of which is the one that must come.
  Block parse_block(std::initializer_list<std::string_view> enders) {
    const Level level(*this);
    Block block;
    while (!is_at(Token::Kind::kEnd)) {
      const Token& token = tokens_[position_++];
      const bool is_tag = token.kind == Token::Kind::kBlockBegin;
      if (is_tag && std::ranges::any_of(enders, [&](auto ender) { return is_at(ender); })) return block;
      Statement& statement = block.emplace_back(Statement{Statement::Kind::kPrint, token.line});
      if (token.kind == Token::Kind::kText) {
        statement.expressions.push_back(literal(Text::trusted(token.text)));
        continue;
      }
      if (is_tag) {
        parse_tag(statement);
      } else {
        statement.expressions.push_back(parse_tuple());
      }
      expect_tag_end();
    }
    if (enders.size() != 0) fail_expecting(fmt::format("'{}'", *std::rbegin(enders)));
    return block;
  }

  void parse_body(Statement& statement, std::initializer_list<std::string_view> enders) {
    expect_tag_end();
    statement.blocks.push_back(parse_block(enders));
  }

  // A body whose text becomes a value, so no loop outside it can be left from within.
  void parse_captured_body(Statement& statement, std::string_view ender) {
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    parse_body(statement, {ender});
    is_in_loop_ = was_in_loop;
    expect(ender);
  }

  void parse_tag(Statement& statement) {
    const std::string name = expect_name();
    if (name == "if") return parse_if(statement);
    if (name == "for") return parse_for(statement);
    if (name == "set") return parse_set(statement);
    if (name == "macro") return parse_macro(statement);
    if (name == "break" || name == "continue") {
      if (!is_in_loop_) fail(fmt::format("'{}' is outside a loop", name));
      statement.kind = name == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue;
    } else if (name == "filter") {
      statement.expressions.push_back(parse_filters(parse_filter({Kind::kCapture})));
      parse_captured_body(statement, "endfilter");
    } else if (name == "generation") {
      statement.expressions.push_back({Kind::kCapture});
      parse_captured_body(statement, "endgeneration");
    } else {
      fail(fmt::format("the tag '{}' is misplaced or not supported", name));
    }
  }

  void parse_if(Statement& statement) {
    statement.kind = Statement::Kind::kIf;
    do {
      statement.expressions.push_back(parse_expression());
      parse_body(statement, {"elif", "else", "endif"});
    } while (accept("elif"));
    if (accept("else")) parse_body(statement, {"endif"});
    expect("endif");
  }

  Target parse_target() {
    Target target;
    const bool has_brackets = accept("(");
    do {
      target.names.push_back(expect_name());
    } while (accept(","));
    if (has_brackets) expect(")");
    return target;
  }

  void parse_for(Statement& statement) {
    statement.kind = Statement::Kind::kFor;
    statement.target = parse_target();
    expect("in");
    statement.expressions.push_back(parse_tuple(&Parser::parse_or));
    if (accept("if")) statement.expressions.push_back(parse_expression());
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    parse_body(statement, {"else", "endfor"});
    is_in_loop_ = was_in_loop;
    if (accept("else")) parse_body(statement, {"endfor"});
    expect("endfor");
  }

  void parse_set(Statement& statement) {
    statement.kind = Statement::Kind::kSet;
    statement.target = parse_target();
    if (statement.target.names.size() == 1 && accept(".")) statement.target.attribute = expect_name();
    if (accept("=")) return statement.expressions.push_back(parse_tuple());
    statement.expressions.push_back(parse_filters({Kind::kCapture}));
    parse_captured_body(statement, "endset");
  }

  void parse_macro(Statement& statement) {
    statement.kind = Statement::Kind::kMacro;
    statement.target.names.push_back(expect_name());
    expect("(");
    parse_items(")", [&] {
      statement.target.names.push_back(expect_name());
      statement.expressions.push_back(accept("=") ? parse_expression() : literal(Undefined()));
    });
    parse_captured_body(statement, "endmacro");
  }

  // Expressions, from the loosest to the tightest

  void add_operand(Expression& node, Expression operand) const {
    node.depth = std::max(node.depth, operand.depth + 1);
    check_depth(node.depth);
    node.operands.push_back(std::move(operand));
  }

  Expression wrap(Kind kind, Expression first, std::string name = {}) const {
    Expression node{.kind = kind, .name = std::move(name)};
    add_operand(node, std::move(first));
    return node;
  }

  Expression parse_tuple(Expression (Parser::*parse_item)() = &Parser::parse_expression) {
    Expression node = (this->*parse_item)();
    if (!is_at(",")) return node;
    node = wrap(Kind::kTuple, std::move(node));
    while (accept(",") && !is_at(Token::Kind::kTagEnd)) add_operand(node, (this->*parse_item)());
    return node;
  }

  Expression parse_expression() {
    const Level level(*this);
    Expression node = parse_or();
    while (accept("if")) {
      Expression choice = wrap(Kind::kConditional, parse_or());
      add_operand(choice, std::move(node));
      add_operand(choice, accept("else") ? parse_expression() : literal(Undefined()));
      node = std::move(choice);
    }
    return node;
  }

  Expression parse_logic(Kind kind, std::string_view word, Expression (Parser::*parse_operand)()) {
    Expression node = (this->*parse_operand)();
    if (is_at(word)) node = wrap(kind, std::move(node));
    while (accept(word)) add_operand(node, (this->*parse_operand)());
    return node;
  }

  Expression parse_or() { return parse_logic(Kind::kOr, "or", &Parser::parse_and); }
  Expression parse_and() { return parse_logic(Kind::kAnd, "and", &Parser::parse_not); }

  Expression parse_not() {
    if (!accept("not")) return parse_comparison();
    const Level level(*this);
    return wrap(Kind::kNot, parse_not());
  }

  Expression parse_chain(Kind kind, Spellings spellings, Expression (Parser::*parse_operand)()) {
    Expression node = (this->*parse_operand)();
    for (bool is_first = true;; is_first = false) {
      const auto* found =
          std::ranges::find_if(spellings, [&](const auto& entry) { return accept(entry.first); });
      if (found == spellings.end()) return node;
      if (found->second == Operator::kNotIn) expect("in");
      if (is_first) node = wrap(kind, std::move(node));
      node.operators.push_back(found->second);
      add_operand(node, (this->*parse_operand)());
    }
  }

  Expression parse_comparison() {
    return parse_chain(Kind::kComparison,
                       {{"==", Operator::kEqual},
                        {"!=", Operator::kNotEqual},
                        {"<", Operator::kLess},
                        {"<=", Operator::kLessOrEqual},
                        {">", Operator::kGreater},
                        {">=", Operator::kGreaterOrEqual},
                        {"in", Operator::kIn},
                        {"not", Operator::kNotIn}},
                       &Parser::parse_sum);
  }

  Expression parse_sum() {
    return parse_chain(Kind::kArithmetic, {{"+", Operator::kAdd}, {"-", Operator::kSubtract}},
                       &Parser::parse_concatenation);
  }

  Expression parse_concatenation() {
    return parse_chain(Kind::kArithmetic, {{"~", Operator::kConcatenate}}, &Parser::parse_product);
  }

  Expression parse_product() {
    return parse_chain(Kind::kArithmetic,
                       {{"*", Operator::kMultiply},
                        {"/", Operator::kDivide},
                        {"//", Operator::kFloorDivide},
                        {"%", Operator::kModulo}},
                       &Parser::parse_power);
  }

  Expression parse_power() {
    return parse_chain(Kind::kArithmetic, {{"**", Operator::kPower}}, &Parser::parse_filtered);
  }

  Expression parse_filtered() { return parse_filters(parse_signed()); }

  Expression parse_signed() {
    const bool is_negative = accept("-");
    if (!is_negative && !accept("+")) return parse_postfix();
    const Level level(*this);
    Expression node = wrap(Kind::kArithmetic, literal(int64_t{0}));
    node.operators.push_back(is_negative ? Operator::kSubtract : Operator::kAdd);
    add_operand(node, parse_signed());
    return node;
  }

  Expression parse_filters(Expression node) {
    while (is_at("|") || is_at("is")) {
      node = tokens_[position_++].text == "|" ? parse_filter(std::move(node)) : parse_test(std::move(node));
    }
    return node;
  }

  Expression parse_filter(Expression subject) {
    Expression node = wrap(Kind::kFilter, std::move(subject), expect_name());
    if (accept("(")) parse_arguments(node);
    return node;
  }

  Expression parse_test(Expression subject) {
    const bool is_negated = accept("not");
    Expression node = wrap(Kind::kTest, std::move(subject), expect_name());
    const bool is_at_keyword = is_at("else") || is_at("or") || is_at("and") || is_at("if") || is_at("is");
    if (accept("(")) {
      parse_arguments(node);
    } else if ((is_at(Token::Kind::kName) && !is_at_keyword) || is_at(Token::Kind::kString) ||
               is_at(Token::Kind::kNumber) || is_at("[") || is_at("{")) {
      add_operand(node, parse_postfix());
    }
    if (is_negated) node = wrap(Kind::kNot, std::move(node));
    return node;
  }

  void parse_arguments(Expression& call) {
    parse_items(")", [&] {
      if (call.operands.size() > kMaxArguments)
        fail(fmt::format("a call has over {} arguments", kMaxArguments));
      if (is_at("=", 1)) {
        call.keywords.push_back(expect_name());
        expect("=");
      } else if (!call.keywords.empty()) {
        fail("a positional argument follows a named one");
      }
      add_operand(call, parse_expression());
    });
  }

  Expression parse_postfix() {
    Expression node = parse_primary();
    while (true) {
      if (accept("(")) {
        node = wrap(Kind::kCall, std::move(node));
        parse_arguments(node);
      } else if (accept("[")) {
        node = parse_subscript(std::move(node));
      } else if (!accept(".")) {
        return node;
      } else if (is_at(Token::Kind::kNumber)) {
        node = wrap(Kind::kItem, std::move(node));
        add_operand(node, parse_primary());
      } else {
        node = wrap(Kind::kAttribute, std::move(node), expect_name());
      }
    }
  }

  Expression parse_subscript(Expression object) {
    Expression node = wrap(Kind::kItem, std::move(object));
    const auto parse_bound = [&] { return is_at(":") || is_at("]") ? literal(None()) : parse_expression(); };
    add_operand(node, is_at(":") ? literal(None()) : parse_expression());
    if (accept(":")) {
      node.kind = Kind::kSlice;
      add_operand(node, parse_bound());
      add_operand(node, accept(":") ? parse_bound() : literal(None()));
    }
    expect("]");
    return node;
  }

  Expression parse_primary() {
    if (accept("true") || accept("True")) return literal(true);
    if (accept("false") || accept("False")) return literal(false);
    if (accept("none") || accept("None")) return literal(None());
    if (is_at(Token::Kind::kName)) return {.kind = Kind::kVariable, .name = expect_name()};
    if (is_at(Token::Kind::kNumber)) {
      return literal(peek().text.find_first_of(".eE") == std::string::npos ? Value(parse_number<int64_t>())
                                                                           : Value(parse_number<double>()));
    }
    if (is_at(Token::Kind::kString)) {
      std::string text;
      while (is_at(Token::Kind::kString)) text += tokens_[position_++].text;
      return literal(Text::trusted(text));
    }
    return parse_brackets();
  }

  template <typename Number>
  Number parse_number() {
    const std::string& text = peek().text;
    Number number = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
      fail(fmt::format("the number {} is out of range", text));
    }
    ++position_;
    return number;
  }

  Expression parse_brackets() {
    Expression node;
    const auto parse_item = [&] { add_operand(node, parse_expression()); };
    if (accept("(")) {
      node.kind = Kind::kTuple;
      if (!parse_items(")", parse_item) && node.operands.size() == 1) return std::move(node.operands[0]);
    } else if (accept("[")) {
      node.kind = Kind::kList;
      parse_items("]", parse_item);
    } else if (accept("{")) {
      node.kind = Kind::kDict;
      parse_items("}", [&] {
        parse_item();
        expect(":");
        parse_item();
      });
    } else {
      fail_expecting("a value");
    }
    return node;
  }

  const std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
  bool is_in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) { return Parser(source).parse_template(); }

}  // namespace qwick::jinja
