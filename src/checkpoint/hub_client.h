#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/find_model.h"
#include "checkpoint/hub_settings.h"

namespace qwick {

// A failure of the network or the server, which another try may not meet.
class HubInterrupted : public HubUnavailable {
 public:
  using HubUnavailable::HubUnavailable;
};

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string hash;  // the SHA-256 of a large file, or Git's SHA-1 of a small one
  size_t size = 0;
};

struct HubLookup {
  std::optional<RemoteFile> file;
  bool is_surely_absent = false;  // the hub said so itself, where a mirror may merely lack the file
};

struct Listing {
  std::string commit;
  std::vector<std::string> names;  // only those that are safe to use in a path
};

// One connection to the hub, for one repository and one thread. All but `list` use the /resolve/ route, which
// every mirror has. Failures throw HubUnavailable, with the bare cause.
class HubClient {
 public:
  HubClient(const HubSettings& settings, std::string repository);

  HubLookup look_up(const std::string& revision, const std::string& file_name);
  // Nothing if the hub has no such revision, or a mirror no such route.
  std::optional<Listing> list(const std::string& revision);

  // Passes the bytes from `offset` on to `sink`, which may throw. Returns false, having passed none, if the
  // server can only start from the beginning.
  bool download(const RemoteFile& file, size_t offset, const std::function<void(std::string_view)>& sink);

 private:
  using Headers = std::map<std::string, std::string>;

  void prepare(const std::string& route);
  std::string file_route(const std::string& revision, const std::string& file_name) const;
  std::string escape(const std::string& text) const;
  long status() const;
  [[noreturn]] void fail(int curl_code, const std::string& file_name) const;

  const HubSettings& settings_;
  std::string repository_;
  std::unique_ptr<void, void (*)(void*)> curl_;
  Headers headers_;  // by lower-case name
};

}  // namespace qwick
