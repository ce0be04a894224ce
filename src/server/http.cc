#include "server/http.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <csignal>
#include <optional>
#include <unordered_map>

#include "base/error.h"
#include "server/limits.h"

namespace qwick {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;
using Tcp = asio::ip::tcp;
using Socket = asio::basic_stream_socket<Tcp, asio::io_context::executor_type>;

constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kKeptBufferBytes = size_t{64} << 10;
constexpr size_t kNumWorkers = 8;
constexpr size_t kNumWaiters = 32;
constexpr std::chrono::seconds kSweepInterval{1};
constexpr std::chrono::seconds kLingerTimeout{10};
constexpr auto kNever = Clock::time_point::max();

std::string_view to_view(boost::beast::string_view text) { return {text.data(), text.size()}; }

asio::ip::address resolve(const std::string& host) {
  asio::io_context context;
  ErrorCode error;
  const auto found = Tcp::resolver(context).resolve(host, "0", Tcp::resolver::passive, error);
  if (error) throw Error("cannot listen on --host {}: {}", host, error.message());
  // Where a name has both, IPv4 is the one that every client tries.
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry.endpoint().address();
  }
  return found.begin()->endpoint().address();
}

// The usual soft limit of 1,024 is fewer than the streams that one GPU can feed and queue.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// A read is pending even while a request is being answered, which is how a hang-up is seen at once.
class Connection final : public HttpReply, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, HttpService& service, std::function<void(Connection*)> on_close)
      : socket_(std::move(socket)), service_(service), on_close_(std::move(on_close)) {}

  void start() {
    ErrorCode ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    await_request();
  }

  void close_if_late(Clock::time_point now) {
    if (now > read_deadline_ || (!writing_.empty() && now > write_deadline_)) close();
  }

  void close_once_written() {
    is_stopping_ = true;
    if (writing_.empty()) close();
  }

  void close() {
    if (!is_open()) return;
    ErrorCode ignored;
    socket_.close(ignored);
    // Deferred, since the closing may come from inside a call that the callback's owner is making.
    if (on_hang_up_) asio::post(socket_.get_executor(), std::exchange(on_hang_up_, {}));
    on_close_(this);
  }

  bool is_open() const override { return socket_.is_open(); }

  void on_hang_up(std::function<void()> callback) override {
    if (is_open()) on_hang_up_ = std::move(callback);
  }

  void add_header(std::string_view name, std::string_view value) override {
    fmt::format_to(std::back_inserter(extra_headers_), "{}: {}\r\n", name, value);
  }

  void send(const HttpResponse& response) override {
    if (!is_open()) return;
    for (const auto& [name, value] : response.headers) add_header(name, value);
    if (response.status != 204) {
      add_header("Content-Type", "application/json");
      add_header("Content-Length", std::to_string(response.body.size()));
    }
    append_head(response.status);
    if (!wants_head_only_) unwritten_ += response.body;
    complete_answer();
  }

  void send_events(std::string_view events) override {
    if (unwritten_.size() > kMaxUnreadBytes) close();
    if (!is_open()) return;
    append_events(events);
    write();
  }

  void end_events(std::string_view last_events) override {
    if (!is_open()) return;
    append_events(last_events);
    if (takes_chunks_) unwritten_ += "0\r\n\r\n";
    complete_answer();
  }

 private:
  enum class State { kReading, kAnswering, kStreaming, kAnswered, kLingering };

  void await_request() {
    state_ = State::kReading;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    request_ = {};
    keeps_alive_ = wants_head_only_ = false;
    read_deadline_ = Clock::now() + kIdleTimeout;
    if (input_.size() > 0) parse();
    read();
  }

  void read() {
    // Requests sent ahead of their turn wait in the socket once enough of them are here.
    const bool is_full = state_ != State::kReading && input_.size() > kMaxHeaderBytes;
    if (is_reading_ || is_full || !is_open()) return;
    is_reading_ = true;
    socket_.async_read_some(
        asio::buffer(arrived_),
        [self = shared_from_this()](ErrorCode error, size_t size) { self->on_read(error, size); });
  }

  void on_read(ErrorCode error, size_t size) {
    is_reading_ = false;
    if (error && state_ == State::kAnswered) {
      is_stopping_ = true;  // the client may have closed only its own direction
      return;
    }
    if (error || !is_open()) return close();
    if (state_ != State::kLingering) {
      input_.commit(asio::buffer_copy(input_.prepare(size), asio::buffer(arrived_, size)));
    }
    if (state_ == State::kReading) parse();
    read();
  }

  void parse() {
    if (!parser_->got_some()) read_deadline_ = Clock::now() + kRequestTimeout;
    while (!parser_->is_done()) {
      if (input_.size() == 0) return;
      const bool had_head = parser_->is_header_done();
      ErrorCode error;
      input_.consume(parser_->put(input_.data(), error));
      if (error == http::error::need_more) {
        // The parser itself sets no limit on a chunk's extensions or on trailers.
        if (input_.size() <= kMaxHeaderBytes) return;
        error = http::error::header_limit;
      }
      if (error) return refuse(error);
      if (!had_head && parser_->is_header_done() && !accept_head()) return;
    }
    keeps_alive_ = takes_chunks_ && parser_->keep_alive();
    request_.body = std::move(parser_->get().body());
    state_ = State::kAnswering;
    read_deadline_ = kNever;
    service_.handle(std::move(request_), shared_from_this());
  }

  bool accept_head() {
    const auto& head = parser_->get();
    const std::string_view target = to_view(head.target());
    request_.method = to_view(head.method_string());
    request_.path = target.substr(0, target.find('?'));
    for (const auto& field : head) {
      std::string name(to_view(field.name_string()));
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
      request_.headers.emplace_back(std::move(name), to_view(field.value()));
    }
    takes_chunks_ = head.version() >= 11;
    wants_head_only_ = head.method() == http::verb::head;
    if (!service_.screen(request_, *this)) return false;
    if (takes_chunks_ && !parser_->is_done() &&
        boost::beast::iequals(head[http::field::expect], "100-continue")) {
      unwritten_ += "HTTP/1.1 100 Continue\r\n\r\n";
      write();
    }
    return true;
  }

  void refuse(ErrorCode error) {
    if (error == http::error::body_limit) {
      send(service_.refusal(413, fmt::format("the request body is over {} MiB", kMaxBodyBytes >> 20)));
    } else if (error == http::error::header_limit) {
      send(service_.refusal(431, fmt::format("the request headers are over {} KiB", kMaxHeaderBytes >> 10)));
    } else {
      send(service_.refusal(400, "this is not a valid HTTP request: " + error.message()));
    }
  }

  void append_head(int status) {
    const std::string_view reason = to_view(http::obsolete_reason(http::int_to_status(status)));
    fmt::format_to(std::back_inserter(unwritten_), "HTTP/1.1 {} {}\r\n{}{}\r\n", status, reason,
                   std::exchange(extra_headers_, {}), keeps_alive_ ? "" : "Connection: close\r\n");
  }

  void append_events(std::string_view events) {
    if (state_ != State::kStreaming) {
      state_ = State::kStreaming;
      add_header("Content-Type", "text/event-stream; charset=utf-8");
      add_header("Cache-Control", "no-cache");
      add_header("X-Accel-Buffering", "no");  // nginx would otherwise hold the events back
      if (takes_chunks_) add_header("Transfer-Encoding", "chunked");
      append_head(200);
    }
    if (events.empty()) return;
    if (takes_chunks_) fmt::format_to(std::back_inserter(unwritten_), "{:x}\r\n", events.size());
    unwritten_ += events;
    if (takes_chunks_) unwritten_ += "\r\n";
  }

  void complete_answer() {
    state_ = State::kAnswered;
    on_hang_up_ = nullptr;
    write();
  }

  void write() {
    if (!writing_.empty() || unwritten_.empty()) return;
    writing_.swap(unwritten_);
    write_from(0);
  }

  void write_from(size_t offset) {
    write_deadline_ = Clock::now() + kStallTimeout;
    socket_.async_write_some(asio::buffer(writing_) + offset,
                             [self = shared_from_this(), offset](ErrorCode error, size_t size) {
                               self->on_written(error, offset + size);
                             });
  }

  void on_written(ErrorCode error, size_t offset) {
    if (error || !is_open()) return close();
    if (offset < writing_.size()) return write_from(offset);
    writing_.clear();
    if (writing_.capacity() > kKeptBufferBytes) writing_.shrink_to_fit();
    if (!unwritten_.empty()) return write();
    if (is_stopping_) return close();
    if (state_ != State::kAnswered) return;
    if (keeps_alive_) return await_request();
    linger();
  }

  // Closing with input unread would reset the connection, and the client could lose the answer.
  void linger() {
    state_ = State::kLingering;
    ErrorCode ignored;
    socket_.shutdown(Socket::shutdown_send, ignored);
    input_.clear();
    read_deadline_ = Clock::now() + kLingerTimeout;
    read();
  }

  Socket socket_;
  HttpService& service_;
  std::function<void(Connection*)> on_close_;
  std::function<void()> on_hang_up_;
  State state_ = State::kReading;
  bool is_stopping_ = false;

  std::array<char, kReadBytes> arrived_;
  boost::beast::flat_buffer input_;
  bool is_reading_ = false;
  Clock::time_point read_deadline_ = kNever;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;

  bool keeps_alive_ = false;
  bool takes_chunks_ = false;
  bool wants_head_only_ = false;
  std::string extra_headers_;
  std::string unwritten_;
  std::string writing_;  // empty unless a write is pending
  Clock::time_point write_deadline_ = kNever;
};

}  // namespace

std::string_view HttpRequest::header(std::string_view name) const {
  const auto found = std::ranges::find(headers, name, &HttpHeaders::value_type::first);
  return found == headers.end() ? std::string_view() : found->second;
}

bool is_loopback(const std::string& host) { return resolve(host).is_loopback(); }

class HttpServer::Loop {
 public:
  Loop(const std::string& host, int port) : endpoint(resolve(host), port) {
    ErrorCode error;
    acceptor_.open(endpoint.protocol(), error);
    if (!error) acceptor_.set_option(Tcp::acceptor::reuse_address(true), error);
    if (!error) acceptor_.bind(endpoint, error);
    if (!error) acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    if (error == asio::error::address_in_use) {
      throw Error("port {} is already in use on {}. Stop what is using it, or choose another with --port",
                  port, host);
    }
    if (error) throw Error("cannot listen on {} port {}: {}", host, port, error.message());
    endpoint = acceptor_.local_endpoint();
  }

  void stop_on_signals() {
    signals_.emplace(context, SIGINT, SIGTERM);
    signals_->async_wait([this](ErrorCode error, int /*signal*/) {
      if (error) return;
      signals_->clear();  // so a second one ends the process at once
      stop();
    });
  }

  void run(HttpService& service) {
    service_ = &service;
    raise_descriptor_limit();
    accept();
    sweep();
    try {
      context.run();
    } catch (...) {
      end_workers();
      throw;
    }
    end_workers();
  }

  void stop() {
    if (!acceptor_.is_open()) return;
    acceptor_.close();
    service_->finish_all();
    for (const auto& connection : open_connections()) connection->close_once_written();
    if (connections_.empty()) context.stop();
    timer_.expires_after(kSweepInterval);
    timer_.async_wait([this](ErrorCode /*error*/) { context.stop(); });
  }

  asio::io_context context{1};
  asio::thread_pool workers{kNumWorkers};
  asio::thread_pool waiters{kNumWaiters};
  Tcp::endpoint endpoint;

 private:
  void end_workers() {
    workers.stop();
    waiters.stop();
    workers.join();
    waiters.join();
  }

  void accept() {
    is_accepting_ = true;
    acceptor_.async_accept(context, [this](ErrorCode error, Socket socket) {
      // Out of descriptors, most likely. The next sweep tries again.
      is_accepting_ = false;
      if (error || !acceptor_.is_open()) return;
      const auto connection =
          std::make_shared<Connection>(std::move(socket), *service_, [this](auto* closed) {
            connections_.erase(closed);
            if (connections_.empty() && !acceptor_.is_open()) context.stop();
          });
      connections_.emplace(connection.get(), connection);
      connection->start();
      accept();
    });
  }

  // One timer for all connections, so that a token costs no timer.
  void sweep() {
    timer_.expires_after(kSweepInterval);
    timer_.async_wait([this](ErrorCode error) {
      if (error || !acceptor_.is_open()) return;
      const auto now = Clock::now();
      for (const auto& connection : open_connections()) connection->close_if_late(now);
      service_->tick();
      if (!is_accepting_) accept();
      sweep();
    });
  }

  // A copy, since closing one changes the set.
  std::vector<std::shared_ptr<Connection>> open_connections() const {
    std::vector<std::shared_ptr<Connection>> open;
    open.reserve(connections_.size());
    for (const auto& entry : connections_) open.push_back(entry.second);
    return open;
  }

  Tcp::acceptor acceptor_{context};
  asio::steady_timer timer_{context};
  std::optional<asio::signal_set> signals_;
  HttpService* service_ = nullptr;
  bool is_accepting_ = false;
  std::unordered_map<Connection*, std::shared_ptr<Connection>> connections_;
};

HttpServer::HttpServer(const std::string& host, int port) : loop_(std::make_unique<Loop>(host, port)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const asio::ip::address address = loop_->endpoint.address();
  const int port = loop_->endpoint.port();
  if (address.is_v6()) {
    return fmt::format("http://[{}]:{}", address.is_unspecified() ? "::1" : address.to_string(), port);
  }
  return fmt::format("http://{}:{}", address.is_unspecified() ? "127.0.0.1" : address.to_string(), port);
}

void HttpServer::stop_on_signals() { loop_->stop_on_signals(); }

void HttpServer::run(HttpService& service) { loop_->run(service); }

void HttpServer::stop() {
  post_to_loop([this] { loop_->stop(); });
}

void HttpServer::post_to_loop(std::function<void()> task) { asio::post(loop_->context, std::move(task)); }

void HttpServer::post_to_worker(std::function<void()> task) { asio::post(loop_->workers, std::move(task)); }

void HttpServer::post_to_waiter(std::function<void()> task) { asio::post(loop_->waiters, std::move(task)); }

}  // namespace qwick
