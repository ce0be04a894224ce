// Takes the place of xgrammar's expression for a JSON string's pattern, which ignores a maxLength beside it. The
// pattern must be able to end at that length.

const int32_t text = RegexExpression(*spec.pattern, /*json_string=*/true);
if (spec.max_length == -1) return text;
const int32_t limited = builder_.AddRuleWithHint(rule_name + "_limited", Choice({Sequence({text})}));
builder_.UpdateMaxChars(limited, spec.max_length);
return RuleRef(limited);
