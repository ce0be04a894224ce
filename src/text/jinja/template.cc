#include "text/jinja/template.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <deque>
#include <utility>

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace qwick::jinja {
namespace {

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr int kMaxRecursion = 1000;     // blocks and expressions under way
constexpr int64_t kMaxRange = 100'000;  // as in Jinja2's sandbox

// How the limits grow with the variables.
constexpr size_t kWorkPerInputByte = 256;
constexpr size_t kTextPerInputByte = 8;

size_t measure(const Value& value);

size_t measure(const Dict& dict) {
  size_t bytes = 0;
  for (const auto& [key, value] : dict.entries()) bytes += measure(key) + measure(value);
  return bytes;
}

size_t measure(const Value& value) {
  size_t bytes = sizeof(Value);
  if (const Text* text = value.get<Text>()) bytes += text->size();
  if (const Dict* dict = value.get_dict()) bytes += measure(*dict);
  if (const List* list = value.get_list()) {
    for (const Value& item : list->items) bytes += measure(item);
  }
  return bytes;
}

Value make_range(const Arguments& arguments, Budget& budget) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.require(has_start ? 1 : 0, "stop").as_integer();
  const int64_t stride = arguments.get(2, "step", int64_t{1}).as_integer();
  if (stride == 0) throw Error("a range's step cannot be zero");
  std::vector<Value> items;
  for (int64_t i = has_start ? arguments.positional[0].as_integer() : 0; stride > 0 ? i < stop : i > stop;) {
    if (std::ssize(items) == kMaxRange) throw Error("a range has over {} items", kMaxRange);
    budget.step();
    items.emplace_back(i);
    if (__builtin_add_overflow(i, stride, &i)) break;
  }
  return Value::list(std::move(items));
}

Dict make_dict(const Arguments& arguments, Budget& budget) {
  Dict dict;
  const auto set = [&](const Value& key, const Value& value) {
    budget.spend(measure(key) + 4 * Budget::kStepWork);
    dict.set(key, value);
  };
  for (const Value& initial : arguments.positional) {
    if (initial.get_dict() == nullptr) throw Error("expected a dictionary, but got {}", initial.describe());
    for (const auto& [key, value] : initial.get_dict()->entries()) set(key, value);
  }
  for (const auto& [name, value] : arguments.named) set(Text::trusted(name), value);
  return dict;
}

Value format_now(const Text& pattern, Budget& budget) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> buffer;
  budget.spend(pattern.size() + buffer.size());
  const size_t size =
      std::strftime(buffer.data(), buffer.size(), std::string(pattern.view()).c_str(), &local);
  TextBuilder out(budget);
  out.append({buffer.data(), size}, pattern.has_mark());
  return out.finish();
}

class Interpreter {
 public:
  Interpreter(const Dict& variables, Budget& budget) : variables_(variables), budget_(budget) {}

  int line() const { return line_; }

  MarkedText render(const Block& body) {
    const Scope scope(*this, 0);
    TextBuilder out(budget_);
    run(body, out);
    return out.take();
  }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  struct Frame {
    size_t parent;  // where a name that is not here is looked for; the first frame is its own
    size_t id;
    std::map<std::string_view, Value> variables;
  };

  // A frame for as long as it lives. As in Jinja2, a macro call and each turn of a loop have one.
  class Scope {
   public:
    Scope(Interpreter& interpreter, size_t parent) : frames_(interpreter.frames_) {
      frames_.push_back({parent, interpreter.num_scopes_++});
    }
    explicit Scope(Interpreter& interpreter) : Scope(interpreter, interpreter.frames_.size() - 1) {}
    ~Scope() { frames_.pop_back(); }

   private:
    std::vector<Frame>& frames_;
  };

  class Level {
   public:
    explicit Level(Interpreter& interpreter) : depth_(interpreter.depth_) {
      interpreter.budget_.step();
      if (++depth_ > kMaxRecursion) throw Error("it recurses too deeply");
    }
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

  void define(std::string_view name, Value value) { frames_.back().variables[name] = std::move(value); }

  Value look_up(std::string_view name) const {
    for (size_t index = frames_.size() - 1;; index = frames_[index].parent) {
      const auto& variables = frames_[index].variables;
      if (const auto found = variables.find(name); found != variables.end()) return found->second;
      if (index == 0) break;
    }
    if (const Value* value = variables_.find(name)) return *value;
    for (const std::string_view builtin : {"dict", "namespace", "raise_exception", "range", "strftime_now"}) {
      if (name == builtin) return Builtin{builtin};
    }
    return Undefined{name};
  }

  void assign(const Target& target, Value value) {
    if (!target.attribute.empty()) {
      const Value owner = look_up(target.names[0]);
      if (!owner.is<Namespace>()) throw Error("cannot set an attribute of {}", owner.describe());
      owner.get<Namespace>()->attributes->set(target.attribute.c_str(), std::move(value));
    } else if (target.names.size() == 1) {
      define(target.names[0], std::move(value));
    } else {
      const auto parts = iterate(value, budget_);
      if (parts->items.size() != target.names.size()) {
        throw Error("cannot unpack {} values into {} names", parts->items.size(), target.names.size());
      }
      budget_.step(target.names.size());
      for (size_t i = 0; i < target.names.size(); ++i) define(target.names[i], parts->items[i]);
    }
  }

  Flow run(const Block& block, TextBuilder& out) {
    const Level level(*this);
    for (const Statement& statement : block) {
      line_ = statement.line;
      budget_.step();
      if (const Flow flow = run(statement, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement, TextBuilder& out) {
    switch (statement.kind) {
      case Statement::Kind::kPrint: out.append(to_text(evaluate_with_body(statement), budget_)); break;
      case Statement::Kind::kSet: assign(statement.target, evaluate_with_body(statement)); break;
      case Statement::Kind::kIf: return run_if(statement, out);
      case Statement::Kind::kFor: return run_for(statement, out);
      case Statement::Kind::kMacro:
        define(statement.target.names[0], Macro{&statement, frames_.size() - 1, frames_.back().id});
        break;
      case Statement::Kind::kBreak: return Flow::kBreak;
      case Statement::Kind::kContinue: return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Text capture(const Block& block) {
    TextBuilder out(budget_);
    run(block, out);
    return out.finish();
  }

  Value evaluate_with_body(const Statement& statement) {
    if (!statement.blocks.empty()) {
      const Scope scope(*this);
      captured_ = capture(statement.blocks[0]);
    }
    return evaluate(statement.expressions[0]);
  }

  Flow run_if(const Statement& statement, TextBuilder& out) {
    size_t branch = 0;
    while (branch < statement.expressions.size() && !evaluate(statement.expressions[branch]).is_true())
      ++branch;
    return branch < statement.blocks.size() ? run(statement.blocks[branch], out) : Flow::kNext;
  }

  Flow run_for(const Statement& statement, TextBuilder& out) {
    auto list = iterate(evaluate(statement.expressions[0]), budget_);
    if (statement.expressions.size() > 1) {
      const Scope scope(*this);
      std::vector<Value> kept;
      for (const Value& item : list->items) {
        assign(statement.target, item);
        if (evaluate(statement.expressions[1]).is_true()) kept.push_back(item);
      }
      list = iterate(Value::list(std::move(kept)), budget_);
    }
    for (size_t index = 0; index < list->items.size(); ++index) {
      const Scope scope(*this);
      define("loop", Loop{list, index});
      assign(statement.target, list->items[index]);
      if (run(statement.blocks[0], out) == Flow::kBreak) break;
    }
    if (!list->items.empty() || statement.blocks.size() == 1) return Flow::kNext;
    const Scope scope(*this);
    return run(statement.blocks[1], out);
  }

  Value evaluate(const Expression& node) {
    const Level level(*this);
    using Kind = Expression::Kind;
    switch (node.kind) {
      case Kind::kLiteral: return node.literal;
      case Kind::kCapture: return captured_;
      case Kind::kVariable: return look_up(node.name);
      case Kind::kAttribute: return get_attribute(evaluate(node.operands[0]), node.name);
      case Kind::kNot: return !evaluate(node.operands[0]).is_true();
      case Kind::kConditional: return evaluate(node.operands[evaluate(node.operands[0]).is_true() ? 1 : 2]);
      case Kind::kAnd:
      case Kind::kOr: return evaluate_logic(node);
      case Kind::kArithmetic:
      case Kind::kComparison: return evaluate_chain(node);
      case Kind::kCall: return evaluate_call(node);
      case Kind::kFilter:
      case Kind::kTest: return evaluate_filter_or_test(node);
      default: return evaluate_container(node);
    }
  }

  Value evaluate_logic(const Expression& node) {
    Value value;
    for (const Expression& operand : node.operands) {
      value = evaluate(operand);
      if (value.is_true() == (node.kind == Expression::Kind::kOr)) break;
    }
    return value;
  }

  Value evaluate_chain(const Expression& node) {
    const bool is_comparison = node.kind == Expression::Kind::kComparison;
    Value left = evaluate(node.operands[0]);
    for (size_t i = 0; i < node.operators.size(); ++i) {
      Value right = evaluate(node.operands[i + 1]);
      Value result = apply(node.operators[i], left, right, budget_);
      if (is_comparison && !result.is_true()) return false;
      left = std::move(is_comparison ? right : result);
    }
    return is_comparison ? true : left;
  }

  // Makes a list or dictionary, or takes part of one.
  Value evaluate_container(const Expression& node) {
    using Kind = Expression::Kind;
    std::vector<Value> values;
    values.reserve(node.operands.size());
    for (const Expression& operand : node.operands) values.push_back(evaluate(operand));
    if (node.kind == Kind::kItem) return get_item(values[0], values[1], budget_);
    if (node.kind == Kind::kSlice) return get_slice(values[0], values[1], values[2], values[3], budget_);
    if (node.kind != Kind::kDict) return Value::list(std::move(values), node.kind == Kind::kTuple);
    Dict dict;
    for (size_t i = 0; i < values.size(); i += 2) {
      if (values[i].is<Text>()) budget_.spend(values[i].as_text().size());
      dict.set(values[i], values[i + 1]);
    }
    return dict;
  }

  Arguments evaluate_arguments(const Expression& node) {
    Arguments arguments;
    size_t operand = 1;
    while (operand < node.operands.size() - node.keywords.size()) {
      arguments.positional.push_back(evaluate(node.operands[operand++]));
    }
    for (const std::string& name : node.keywords) {
      arguments.named.emplace_back(name, evaluate(node.operands[operand++]));
    }
    return arguments;
  }

  Value evaluate_filter_or_test(const Expression& node) {
    const Value subject = evaluate(node.operands[0]);
    const Arguments arguments = evaluate_arguments(node);
    return node.kind == Expression::Kind::kFilter ? apply_filter(node.name, subject, arguments, budget_)
                                                  : apply_test(node.name, subject, arguments, budget_);
  }

  Value evaluate_call(const Expression& node) {
    const Expression& callee = node.operands[0];
    const bool is_method = callee.kind == Expression::Kind::kAttribute;
    const Value subject = evaluate(is_method ? callee.operands[0] : callee);
    const Arguments arguments = evaluate_arguments(node);
    if (is_method) return call_method(callee.name, subject, arguments, budget_);
    if (const Macro* macro = subject.get<Macro>()) return call_macro(*macro, arguments);
    if (const Builtin* builtin = subject.get<Builtin>()) return call_builtin(builtin->name, arguments);
    throw Error("cannot call {}", subject.describe());
  }

  Value call_macro(const Macro& macro, const Arguments& arguments) {
    const Statement& definition = *macro.definition;
    const std::vector<std::string>& names = definition.target.names;
    if (macro.scope_index >= frames_.size() || frames_[macro.scope_index].id != macro.scope_id) {
      throw Error("the macro '{}' is called outside the block that defines it", names[0]);
    }
    const Scope scope(*this, macro.scope_index);
    size_t num_used = 0;
    for (size_t i = 0; i < definition.expressions.size(); ++i) {
      budget_.step(1 + arguments.named.size());
      const Value* given = arguments.find(i, names[i + 1]);
      define(names[i + 1], given != nullptr ? *given : evaluate(definition.expressions[i]));
      if (given != nullptr) ++num_used;
    }
    if (num_used != arguments.positional.size() + arguments.named.size()) {
      throw Error("the macro '{}' got an argument that it does not take", names[0]);
    }
    const int caller_line = line_;
    Text text = capture(definition.blocks[0]);
    line_ = caller_line;
    return text;
  }

  Value call_builtin(std::string_view name, const Arguments& arguments) {
    if (name == "dict") return make_dict(arguments, budget_);
    if (name == "namespace") return Namespace{&namespaces_.emplace_back(make_dict(arguments, budget_))};
    if (name == "range") return make_range(arguments, budget_);
    if (name == "strftime_now") return format_now(arguments.require(0, "format").as_text(), budget_);
    if (name == "raise_exception")
      throw Raised("{}", to_text(arguments.require(0, "message"), budget_).view());
    throw Error("the method '{}' can only be called where it is named", name);
  }

  const Dict& variables_;
  Budget& budget_;
  std::vector<Frame> frames_;
  std::deque<Dict> namespaces_;
  Value captured_;
  size_t num_scopes_ = 0;
  int depth_ = 0;
  int line_ = 0;
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kMaxSourceBytes) throw Error("it is over {} MiB", kMaxSourceBytes >> 20);
  body_ = std::make_shared<const Block>(parse(source));
}

MarkedText Template::render(const Dict& variables, const Limits& limits) const {
  const size_t input_bytes = measure(variables);
  Budget budget(limits.steps * Budget::kStepWork + input_bytes * kWorkPerInputByte,
                std::min<size_t>(limits.text_bytes + input_bytes * kTextPerInputByte, UINT32_MAX));
  Interpreter interpreter(variables, budget);
  try {
    return interpreter.render(*body_);
  } catch (const Raised&) {
    throw;
  } catch (const Error& error) {
    throw Error("line {}: {}", interpreter.line(), error.what());
  }
}

}  // namespace qwick::jinja
