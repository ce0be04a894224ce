#include "cli/bench_client.h"

#include <curl/curl.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <random>

#include "base/json.h"
#include "base/numbers.h"

namespace qwick {
namespace {

using Clock = std::chrono::steady_clock;

constexpr long kConnectSeconds = 10;
constexpr int kPollMilliseconds = 100;
constexpr size_t kMostUnreadBytes = size_t{1} << 20;
constexpr size_t kMostQuotedBytes = 300;

// One request and its reply.
struct Exchange {
  std::string url;
  std::string body;  // empty for a GET
  // Takes what it can from the front of `unread`, if the status is 200.
  std::function<void(std::string& unread)> consume;
  std::string unread;
};

// The message of an OpenAI error, or else the start of whatever came.
std::string error_message(std::string_view body) {
  const Json json = Json::parse(body, nullptr, false);
  const Json::json_pointer message("/error/message");
  if (json.contains(message) && json[message].is_string()) return json[message];
  return std::string(body.substr(0, kMostQuotedBytes));
}

// Without a count, a chunk is one token.
void count_tokens(std::string_view event, Arrival& arrival) {
  const Json chunk = Json::parse(event);
  if (chunk.contains("error")) throw Error("The server failed during a reply: {}", error_message(event));
  if (chunk.contains("usage") && chunk["usage"].is_object()) {
    arrival.num_tokens = chunk["usage"].at("completion_tokens");
    const Json::json_pointer accepted("/usage/completion_tokens_details/accepted_prediction_tokens");
    if (chunk.contains(accepted) && chunk[accepted].is_number()) arrival.num_accepted = chunk[accepted];
  } else if (!chunk.at("choices").empty()) {
    ++arrival.num_tokens;
  }
}

}  // namespace

// Keeps its connections open from one batch to the next.
class BenchClient::Connections {
 public:
  explicit Connections(const std::string& api_key) {
    // Without the empty Expect, libcurl would wait for leave to send a long prompt.
    headers_.reset(
        curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:"));
    if (api_key.find_first_of("\r\n") != std::string::npos) throw Error("--api-key holds a line break.");
    if (!api_key.empty()) curl_slist_append(headers_.get(), ("Authorization: Bearer " + api_key).c_str());
  }

  void perform(std::vector<Exchange>& exchanges, const std::function<void()>& on_wake) {
    std::vector<Handle> handles;
    handles.reserve(exchanges.size());
    for (Exchange& exchange : exchanges) handles.push_back(start(exchange));
    for (int num_running = 1; num_running > 0;) {
      if (const CURLMcode code = curl_multi_perform(multi_.get(), &num_running); code != CURLM_OK) {
        throw Error("libcurl failed: {}", curl_multi_strerror(code));
      }
      int num_queued = 0;
      while (const CURLMsg* done = curl_multi_info_read(multi_.get(), &num_queued)) check(*done);
      for (size_t i = 0; i < handles.size(); ++i) {
        Exchange& exchange = exchanges[i];
        if (!exchange.unread.empty() && exchange.consume && status(handles[i].get()) == 200) {
          exchange.consume(exchange.unread);
        }
      }
      if (on_wake) on_wake();
      if (num_running > 0) curl_multi_poll(multi_.get(), nullptr, 0, kPollMilliseconds, nullptr);
    }
  }

 private:
  using Handle = std::unique_ptr<CURL, std::function<void(CURL*)>>;

  static size_t receive(char* data, size_t, size_t size, void* exchange) {
    std::string& unread = static_cast<Exchange*>(exchange)->unread;
    return unread.append(data, size).size() > kMostUnreadBytes ? 0 : size;
  }

  static long status(CURL* handle) {
    long code = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static void check(const CURLMsg& done) {
    Exchange* exchange = nullptr;
    curl_easy_getinfo(done.easy_handle, CURLINFO_PRIVATE, &exchange);
    if (done.data.result != CURLE_OK) {
      throw Error("The request to {} failed: {}.", exchange->url, curl_easy_strerror(done.data.result));
    }
    const long code = status(done.easy_handle);
    if (code == 200) return;
    const std::string message = error_message(exchange->unread);
    if (code == 400) throw InvalidRequest("{}", message);
    throw Error("{} answered with status {}: {}", exchange->url, code, message);
  }

  Handle start(Exchange& exchange) {
    Handle owner(curl_easy_init(), [this](CURL* handle) {
      curl_multi_remove_handle(multi_.get(), handle);
      curl_easy_cleanup(handle);
    });
    CURL* handle = owner.get();
    curl_easy_setopt(handle, CURLOPT_URL, exchange.url.c_str());
    curl_easy_setopt(handle, CURLOPT_PROXY, "");  // a proxy would be timed along with the server
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, &exchange);
    curl_easy_setopt(handle, CURLOPT_PRIVATE, &exchange);
    if (!exchange.body.empty()) curl_easy_setopt(handle, CURLOPT_POSTFIELDS, exchange.body.c_str());
    curl_multi_add_handle(multi_.get(), handle);
    return owner;
  }

  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_{curl_multi_init(), curl_multi_cleanup};
};

BenchClient::BenchClient(std::string url, const std::string& api_key, int vocab_size)
    : url_(std::move(url)),
      vocab_size_(vocab_size),
      seed_(std::random_device()()),
      cached_seed_(random_bits(seed_, 1)),
      connections_(std::make_unique<Connections>(api_key)) {
  while (url_.ends_with('/')) url_.pop_back();
  if (!url_.ends_with("/v1")) url_ += "/v1";
  std::vector<Exchange> exchanges = {{url_ + "/models"}};
  connections_->perform(exchanges, {});
  try {
    const Json model = Json::parse(exchanges[0].unread).at("data").at(0);
    model_ = model.at("id");
    if (model.value("max_model_len", Json()).is_number_integer()) max_length_ = model["max_model_len"];
  } catch (const Json::exception&) {
    throw Error("{} did not answer with a list of models.", exchanges[0].url);
  }
}

BenchClient::~BenchClient() = default;

std::string BenchClient::make_body(const Batch& batch) {
  seed_ = random_bits(seed_, 0);
  std::vector<TokenId> prompt(batch.cached_tokens + batch.prompt_tokens);
  for (int i = 0; i < std::ssize(prompt); ++i) {
    prompt[i] =
        static_cast<TokenId>(random_bits(i < batch.cached_tokens ? cached_seed_ : seed_, i) % vocab_size_);
  }
  Json body = {{"model", model_},
               {"prompt", prompt},
               {"max_tokens", batch.output_tokens},
               {"temperature", 0},
               {"ignore_eos", true},
               {"stream", true},
               {"stream_options", {{"include_usage", true}, {"continuous_usage_stats", true}}}};
  if (batch.is_sampled) body.update({{"temperature", 0.7}, {"top_k", 20}, {"top_p", 0.8}});
  return body.dump();
}

std::vector<Trace> BenchClient::run(const Batch& batch, const std::function<void(int)>& on_progress) {
  std::vector<Trace> traces(batch.num_requests);
  Clock::time_point start;
  int total_tokens = 0;
  const auto consume = [&](Trace& trace, std::string& unread) {
    Arrival arrival = trace.empty() ? Arrival() : trace.back();
    arrival.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    const int num_before = arrival.num_tokens;
    size_t begin = 0;
    for (size_t end = 0; (end = unread.find('\n', begin)) != std::string::npos; begin = end + 1) {
      const std::string_view line = std::string_view(unread).substr(begin, end - begin);
      if (line.starts_with("data:") && line.find('{') != std::string::npos) {
        count_tokens(line.substr(line.find(':') + 1), arrival);
      }
    }
    unread.erase(0, begin);
    total_tokens += arrival.num_tokens - num_before;
    if (arrival.num_tokens != num_before) trace.push_back(arrival);
  };

  std::vector<Exchange> exchanges;
  exchanges.reserve(traces.size());
  for (Trace& trace : traces) {
    exchanges.push_back(
        {url_ + "/completions", make_body(batch), [&](std::string& unread) { consume(trace, unread); }});
  }
  start = Clock::now();
  try {
    connections_->perform(exchanges, [&] {
      if (on_progress) on_progress(total_tokens);
    });
  } catch (const Json::exception& error) {
    throw Error("{}/completions did not answer with a stream of completions: {}", url_, error.what());
  }
  for (const Trace& trace : traces) {
    const int num_tokens = trace.empty() ? 0 : trace.back().num_tokens;
    if (num_tokens != batch.output_tokens) {
      throw Error(
          "The server streamed {} tokens where {} were asked for. It must honour stream and ignore_eos.",
          num_tokens, batch.output_tokens);
    }
  }
  return traces;
}

}  // namespace qwick
