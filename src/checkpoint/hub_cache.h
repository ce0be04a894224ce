#pragma once

// One repository in the cache that we share with huggingface_hub:
//   models--OWNER--NAME/blobs/HASH               a file's bytes; HASH.incomplete while they arrive
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a link to the blob
//   models--OWNER--NAME/.no_exist/COMMIT/FILE    marks a file that the commit lacks
//   models--OWNER--NAME/refs/REVISION            the commit that it last meant
//   .locks/models--OWNER--NAME/HASH.lock         held with flock while the blob is written

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/hub_client.h"

namespace qwick {

class HubCache {
 public:
  HubCache(const std::filesystem::path& root, std::string repository);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  std::optional<std::string> find_commit(const std::string& revision) const;
  void remember_commit(const std::string& revision, const std::string& commit) const;

  bool is_absent(const std::string& commit, const std::string& file_name) const;
  void remember_absent(const std::string& commit, const std::string& file_name) const;

  // How much of the file an earlier download left.
  size_t stored_bytes(const RemoteFile& file) const;
  void require_space(size_t bytes) const;

  // Puts the file into its snapshot: downloads the part that is not there yet, and verifies the whole. It
  // reports the new bytes to `on_progress`, which may throw. After a failure the next call resumes.
  void store(const RemoteFile& file, HubClient& client, const std::function<void(size_t)>& on_progress) const;

 private:
  std::filesystem::path blob(const RemoteFile& file) const { return folder_ / "blobs" / file.hash; }

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace qwick
