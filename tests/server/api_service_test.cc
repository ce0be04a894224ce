// What the tests through the program cannot bring about: a device that fails, and bytes that are not text.

#include "server/api_service.h"

#include <curl/curl.h>
#include <gmock/gmock.h>

#include <future>

#include "checkpoint/checkpoint.h"
#include "server/json_writer.h"
#include "tests/engine/hash_backend.h"

namespace qwick {
namespace {

using testing::HasSubstr;

struct Answer {
  long status = 0;
  std::string body;
};

Answer post(const std::string& url, const std::string& body) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  Answer answer;
  const curl_write_callback append = [](char* data, size_t /*one*/, size_t size, void* text) {
    static_cast<std::string*>(text)->append(data, size);
    return size;
  };
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_PROXY, "");
  curl_easy_setopt(curl.get(), CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, append);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &answer.body);
  EXPECT_EQ(curl_easy_perform(curl.get()), CURLE_OK);
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &answer.status);
  return answer;
}

// Returns only if the server stops by itself.
Answer post_to_failing_device(const std::string& body) {
  const Checkpoint model("tiny-model/model", LoadFormat::kDummy);
  HashBackend backend;
  HttpServer server("127.0.0.1", 0);
  Engine engine(backend, model.config(), model.tensors(), [] { return Vocabulary{}; },
                {.max_model_len = 256});
  backend.on_step = [num_steps = 0](const StepPlan& /*plan*/) mutable {
    if (++num_steps == 4) throw Error("the card fell out");
  };
  ApiService service(server, {.names = {"hash"}, .engine = &engine, .vocab_size = model.config().vocab_size},
                     {});
  auto answer = std::async(std::launch::async, post, server.url() + "/v1/completions", body);
  server.run(service);
  return answer.get();
}

TEST(ApiService, AFailedDeviceGivesA500AndStopsTheServer) {
  const Answer answer = post_to_failing_device(R"({"prompt": [1]})");
  EXPECT_EQ(answer.status, 500);
  EXPECT_THAT(answer.body, HasSubstr("the card fell out"));
}

TEST(ApiService, AFailedDeviceEndsAStreamWithAnErrorEvent) {
  const Answer answer = post_to_failing_device(R"({"prompt": [1], "stream": true})");
  EXPECT_EQ(answer.status, 200);
  EXPECT_THAT(answer.body, testing::ContainsRegex("data: ..error.*the card fell out.*data: .DONE.\n\n$"));
}

TEST(JsonWriter, WritesValidJsonForAnyBytes) {
  std::string text;
  JsonWriter(text).begin_array().string("a\xE2\x80").string("\xED\xA0\x80: ").number(1e-7F).end_array();
  EXPECT_EQ(text, "[\"a\uFFFD\uFFFD\",\"\uFFFD\uFFFD\uFFFD: \",1e-07]");
}

}  // namespace
}  // namespace qwick
