#include "server/field.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "server/api_error.h"

namespace qwick {
namespace {

// Long strings go around the parser, so it must make no difference what they hold or where they stand.
TEST(Field, ParsesAsTheLibraryDoes) {
  const std::vector<std::string> pieces = {std::string(5000, 'A'),
                                           std::string(5000, '/'),
                                           "b",
                                           "\\/",
                                           "\\n",
                                           "\\r",
                                           "\\\\",
                                           "\\\"",
                                           "\\u0041",
                                           " ",
                                           "é"};
  std::mt19937 random(1);
  const auto make_string = [&] {
    std::string text = "\"";
    for (auto count = random() % 5; count > 0; --count) text += pieces[random() % pieces.size()];
    return text + '"';
  };
  int num_valid = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string body = "{";
    for (const char* after : {":[", ",1,", "],", ":", "}"}) body += make_string() + after;
    if (random() % 2 == 0) {
      const size_t place = std::min(body.find_first_of("\"\\", random() % body.size()), body.size() - 1);
      body[place] = "\"\\\n\xff,A"[random() % 6];
    }
    const Json expected = Json::parse(body, nullptr, /*allow_exceptions=*/false);
    if (expected.is_object()) {
      ASSERT_EQ(Json::parse(Field::parse(body).json_text()), expected) << trial;
      ++num_valid;
    } else {
      ASSERT_THROW(Field::parse(body), ApiError) << trial;
    }
  }
  EXPECT_GT(num_valid, 400);
  EXPECT_LT(num_valid, 800);
}

}  // namespace
}  // namespace qwick
