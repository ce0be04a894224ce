#include "checkpoint/hub_gguf.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "checkpoint/config_file.h"
#include "checkpoint/gguf_choice.h"
#include "checkpoint/gguf_config.h"

namespace qwick {

GgufFile read_remote_header(HubClient& client, const RemoteFile& file) {
  struct Enough {};
  std::optional<GgufFile> header;
  std::string beginning;
  size_t next_try = size_t{64} << 10;
  const auto sink = [&](std::string_view bytes) {
    beginning += bytes.substr(0, file.size - beginning.size());
    if (beginning.size() < std::min(next_try, file.size)) return;
    try {
      header.emplace(file.name, beginning, file.size);
    } catch (const GgufHeaderGoesOn&) {
      next_try = beginning.size() + beginning.size() / 2;
      return;
    }
    throw Enough();
  };
  try {
    client.download(file, 0, sink);
  } catch (const Enough&) {
    return std::move(header).value();
  }
  if (file.size == 0) return {file.name, "", 0};
  throw HubInterrupted("the download of {} ended early", file.name);
}

GgufPlan plan_gguf_download(std::span<const std::string> names, const HubName& name, const ModelNeeds& needs,
                            const std::function<GgufFile(const std::string&)>& open) {
  GgufPlan plan{.shards = gguf_shards(choose_gguf_model(names, name.label, name.repository))};
  const GgufFile model = open(plan.shards.front());
  const ModelConfig config = read_config(model).model;
  if (needs.tokenizer) expect_byte_level_tokenizer(model);
  // Opening the others checks their types, too.
  const std::string mtp_input = fmt::format("blk.{}.nextn.eh_proj.weight", config.layers.size());
  bool has_mtp = model.tensors().contains(mtp_input);
  for (const std::string& shard : std::span(plan.shards).subspan(1))
    has_mtp |= open(shard).tensors().contains(mtp_input);

  const auto add_first_fitting = [&](Companion kind, const auto& check) {
    for (const std::string& candidate : rank_companions(names, plan.shards.front(), kind)) {
      try {
        const GgufFile companion = open(candidate);
        expect_same_release(companion, model);
        check(companion);
        return plan.companions.push_back(candidate);
      } catch (const HubUnavailable&) {
        throw;
      } catch (const Error& failure) {
        spdlog::warn("Leaving out a file: {}", failure.what());
      }
    }
  };
  if (needs.tower) {
    add_first_fitting(Companion::kTower,
                      [&](const GgufFile& tower) { read_gguf_vision_config(tower, model, config); });
  }
  if (needs.mtp && !has_mtp) {
    add_first_fitting(Companion::kMtp, [&](const GgufFile& layer) {
      if (!layer.tensors().contains(mtp_input))
        throw Error("{} lacks the tensor {}", layer.name(), mtp_input);
    });
  }
  return plan;
}

}  // namespace qwick
