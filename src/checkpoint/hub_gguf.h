#pragma once

// Chooses among a repository's GGUF files, and checks them by their headers before they are downloaded.

#include <functional>

#include "checkpoint/gguf_file.h"
#include "checkpoint/hub_client.h"

namespace qwick {

// Reads little more of the file than its header.
GgufFile read_remote_header(HubClient& client, const RemoteFile& file);

struct GgufPlan {
  std::vector<std::string> companions;  // a vision tower and an MTP layer, if wanted and there
  std::vector<std::string> shards;
};

// `open` gives the header of one of `names`. Throws Error for a model that we cannot run.
GgufPlan plan_gguf_download(std::span<const std::string> names, const HubName& name, const ModelNeeds& needs,
                            const std::function<GgufFile(const std::string&)>& open);

}  // namespace qwick
