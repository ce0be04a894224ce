// What the comparison with Jinja2 in test_jinja.py cannot reach: marks, limits and damaged templates.

#include <gmock/gmock.h>

#include <filesystem>

#include "base/mapped_file.h"
#include "tests/text/mutation.h"
#include "text/jinja/template.h"
#include "text/unicode.h"

namespace qwick::jinja {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

MarkedText render(const std::string& source, std::string_view json = "{}", const Limits& limits = {}) {
  return Template(source).render(*parse_json(json).get_dict(), limits);
}

std::string repeat(std::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(Jinja, ARequestsTextStaysMarkedWhateverIsDoneToIt) {
  for (const std::string expression : {"x",
                                       "'T' + x + 'T'",
                                       "'T' ~ x ~ 'T' ~ x",
                                       "x * 2",
                                       "x[1:]",
                                       "x[::-1]",
                                       "x | trim",
                                       "x | upper | lower",
                                       "x | capitalize",
                                       "x | tojson",
                                       "[x, 'T']",
                                       "{x: x} | tojson(indent=x)",
                                       "d",
                                       "d | tojson",
                                       "d | first",
                                       "x.split() | join('T')",
                                       "['T', 'T'] | join(x)",
                                       "'TaT'.replace('a', x)",
                                       "x | replace(' ', 'T')",
                                       "'T%sT' % x",
                                       "'T{}T'.format(x)",
                                       "x | indent('T', true)",
                                       "x | list | join",
                                       "x | e",
                                       "echo(x)",
                                       "strftime_now(x)",
                                       "x.splitlines()[0]",
                                       "x.rsplit(' ', 1)"}) {
    const MarkedText text = render(
        "{% macro echo(y) %}T{% set z %}{{ y }}{% endset %}{{ z }}{% endmacro %}T{{ " + expression + " }}T",
        R"({"x": " @@ @\n@", "d": {"@": ["@"]}})");
    EXPECT_THAT(text.str(), HasSubstr("@")) << expression;
    for (size_t i = 0; i < text.size(); ++i) {
      const char letter = text.str()[i];
      if (letter != '@' && letter != 'T') continue;
      EXPECT_EQ(text.has_mark(i, i + 1), letter == '@') << expression << " at " << i;
    }
  }
}

TEST(Jinja, StopsRunawayTemplates) {
  const std::string loop = "{% for i in range(100000) %}";
  const std::string grow =
      "{% set n = namespace(x=['a']) %}{% for i in range(60) %}{% set n.x = [n.x, n.x] %}{% endfor %}";
  const std::pair<std::string, const char*> cases[] = {
      {loop + loop + "{% endfor %}{% endfor %}", "too many steps"},
      {grow + "{{ n.x == n.x }}", "too many steps"},
      {grow + "{{ n.x }}", "it makes a text of over"},
      {grow + "{{ n.x | tojson }}", "it makes a text of over"},
      {"{{ '' * 2 ** 62 }}", "too many steps"},
      {"{{ [] * 2 ** 62 }}", "too many steps"},
      {"{{ 'a' * 2 ** 62 }}", "it makes a text of over"},
      {"{{ 2 ** 64 }}", "over 64 bits"},
      {"{{ range(2 ** 40) }}", "a range has over"},
      {"{% set n = namespace(x=1) %}" + loop + "{% set n.x = [n.x] %}{% endfor %}", "nested over"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses too deeply"},
      {"{{ " + repeat("(", 9999) + " }}", "nested over"},
      {"{{ " + repeat("-", 9999) + "1 }}", "nested over"},
      {"{{ " + repeat("not ", 9999) + "1 }}", "nested over"},
      {"{{ x" + repeat(".y", 9999) + " }}", "nested over"},
      {repeat("{% if 1 %}", 9999), "nested over"},
      {"{{ ('a' * 60000).rfind('a' * 30000 ~ 'b') }}", "too many steps"},
      {"{{ " + repeat("x", 200) + " }}", "a name is over"},
      {"{{ f(" + repeat("1, ", 200) + ") }}", "a call has over"},
      {repeat("ab", 1 << 20), "over 1 MiB"},
  };
  for (const auto& [source, message] : cases) {
    EXPECT_THAT(([&source = source] { render(source, "{}", {.steps = 1 << 20, .text_bytes = 1 << 16}); }),
                ThrowsMessage<Error>(HasSubstr(message)))
        << source.substr(0, 200);
  }
}

TEST(Jinja, ErrorsNameTheLineAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"a\n{% if x %}\nb", "line 3: expected 'endif', but the template ends"},
      {"\n{% include 'other' %}", "line 2: the tag 'include' is misplaced or not supported"},
      {"\n\n{{ x.y }}", "line 3: cannot read 'y' of the undefined 'x'"},
      {"{{ 1 | wordwrap }}", "line 1: the filter 'wordwrap' is not supported"},
      {"{{ [].append(1) }}", "line 1: cannot call 'append' on a list"},
  };
  for (const auto& [source, message] : cases) {
    EXPECT_THAT([source = source] { render(source); }, ThrowsMessage<Error>(testing::StrEq(message)));
  }
}

// With no allowance but what grows with the input, only a linear rendering can finish.
TEST(Jinja, WorkIsLinearInTheConversation) {
  const std::string turns = R"({"role": "user", "content": "a"},
      {"role": "assistant", "content": "b", "tool_calls": [{"function": {"name": "f", "arguments": {"x": [1]}}}]},
      {"role": "tool", "content": "c"}, )";
  const Value variables =
      parse_json(R"({"messages": [)" + repeat(turns, 3000) + R"({"role": "user", "content": "d"}]})");
  std::vector<std::string> sources = {
      "{% set n = namespace(text='') %}{% for m in messages %}{% set n.text = n.text ~ m.content ~ '" +
      repeat("-", 50) + "' %}{% endfor %}{{ n.text }}"};
  for (const char* model : {"QwQ-32B", "Qwen3-0.6B", "Qwen3-Coder-Next", "Qwen3.5-27B", "Qwen3.8-27B"}) {
    sources.emplace_back(
        MappedFile(std::filesystem::path("tests/data/models") / model / "chat_template.jinja").text());
  }
  for (const std::string& source : sources) {
    EXPECT_GT(Template(source).render(*variables.get_dict(), {.steps = 0, .text_bytes = 0}).size(),
              9000 * 20);
  }
}

TEST(Jinja, SurvivesMutatedTemplates) {
  const std::vector<std::string> seeds = {
      std::string(MappedFile("tests/data/models/Qwen3.8-27B/chat_template.jinja").text()),
      "{% for k, v in d | dictsort if v %}{{ loop.previtem ~ k ~ v | tojson(indent=2) }}{% endfor %}",
      "{{ s.rsplit(' ', 1)[-1][1:-1:2].strip('é') ~ s.replace('a', 'b', 1) | indent(2) ~ s.splitlines() }}",
      "{{ (n // 2, n % -3, n ** 2, -n / 4, n * [1], 'a%s' % n, '{0}{{'.format(s), range(1, n, 2)[::-1]) }}",
      "{% macro f(a, b=1) %}{% set x | trim %} {{ a }}{% endset %}{{ x }}{% endmacro %}{{ f(f, b=d) }}",
      "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='content') | unique | join(s) }}",
      "{# c -#} {% raw %}{{{% endraw %}{{ '\\u00e9\\x41\\101' if 1 < 1.5e1 <= n is odd else s | int }}"};
  const Value variables = parse_json(R"({"s": " aé 中\r\nb ", "n": 7, "d": {"b": [1.5, null], "a": {}},
      "tools": [{"name": "f"}], "messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "",
      "tool_calls": [{"name": "f", "arguments": {"x": 99999999999999999999}}]}, {"role": "tool", "content": "c"}]})");
  constexpr std::string_view kWords[] = {"{{",
                                         "}}",
                                         "{%",
                                         "%}",
                                         "-",
                                         "(",
                                         ")",
                                         "[",
                                         "]",
                                         ",",
                                         ":",
                                         "'",
                                         "\\",
                                         ".",
                                         "|",
                                         " s ",
                                         " n ",
                                         " d ",
                                         "0",
                                         "-1",
                                         "''",
                                         " none ",
                                         "9223372036854775807",
                                         "1e308",
                                         " not ",
                                         " in ",
                                         " is ",
                                         "|length",
                                         "|list",
                                         "|first",
                                         "*",
                                         "{% break %}",
                                         "{% endfor %}",
                                         " loop "};
  std::mt19937 random(1);
  int num_rendered = 0;
  int num_refused = 0;
  for (int trial = 0; trial < 60000; ++trial) {
    const std::string& seed = seeds[trial % 50 == 0 ? 0 : 1 + trial % (seeds.size() - 1)];
    try {
      const Template mutant(mutate(seed, kWords, random));
      const MarkedText text = mutant.render(*variables.get_dict(), {.steps = 5000, .text_bytes = 1 << 16});
      ASSERT_EQ(find_invalid_utf8(text.str()), std::string::npos);
      ++num_rendered;
    } catch (const Error& error) {
      ASSERT_EQ(find_invalid_utf8(error.what()), std::string::npos) << error.what();
      ++num_refused;
    }
  }
  EXPECT_GT(num_rendered, 3000);
  EXPECT_GT(num_refused, 3000);
}

}  // namespace
}  // namespace qwick::jinja
