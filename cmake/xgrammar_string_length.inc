// Takes the place of xgrammar's rule for a JSON string with minLength or maxLength, which allows no escape yet
// allows raw control characters. A counted repeat of "character or escape" would be right, but then each mask
// has to try the whole vocabulary.

// Each counted character is a rule, and costs a walk over the vocabulary when it is compiled.
constexpr int kMostCounted = 32;
const bool is_short = spec.max_length != -1 && spec.max_length <= kMostCounted;
const bool has_budget = spec.max_length > kMostCounted;

const int32_t quote = ByteString("\"");
const int32_t backslash = ByteString("\\");
const int32_t plain = builder_.AddCharacterClass({{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}, true);
// Without \u, two of which may be one character.
const int32_t escaped = builder_.AddCharacterClass(
    {{'"', '"'}, {'\\', '\\'}, {'/', '/'}, {'b', 'b'}, {'f', 'f'}, {'n', 'n'}, {'r', 'r'}, {'t', 't'}});
const auto character_then = [&](int32_t rest) {
  return std::vector{Sequence({plain, rest}), Sequence({backslash, escaped, rest})};
};

// The string is built from its end.
int32_t rest = is_short ? quote : RuleRef(kBasicStringSub);
if (has_budget) {
  const int32_t any = builder_.AddEmptyRuleWithHint(rule_name + "_rest");
  rest = RuleRef(any);
  std::vector<int32_t> choices = character_then(rest);
  choices.push_back(Empty());
  builder_.UpdateRuleBody(any, Choice(choices));
}
if (const int uncounted = spec.min_length - kMostCounted; uncounted > 0) {
  rest = Sequence({Repeat(rule_name + "_characters", plain, uncounted, uncounted), rest});
}
for (int length = is_short ? spec.max_length : std::min(spec.min_length, kMostCounted); length-- > 0;) {
  std::vector<int32_t> choices = character_then(rest);
  if (length >= spec.min_length) choices.push_back(quote);
  rest = RuleRef(builder_.AddRuleWithHint(rule_name + "_character", Choice(choices)));
}
if (!has_budget) return Sequence({quote, rest});

// A budget counts an escape as the two characters that it is written with, so it errs on the safe side.
const int32_t limited = builder_.AddRuleWithHint(rule_name + "_limited", Choice({Sequence({rest})}));
builder_.UpdateMaxChars(limited, spec.max_length);
return Sequence({quote, RuleRef(limited), quote});
