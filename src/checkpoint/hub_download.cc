#include "checkpoint/hub_download.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/byte_count.h"
#include "base/progress_bar.h"
#include "checkpoint/config_file.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/model_file.h"
#include "checkpoint/safetensors.h"

namespace qwick {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr size_t kMaxConnections = 4;

// Gives up after three interruptions in a row with no rise in `progress`.
template <typename Action, typename Progress>
auto persist(const Action& action, const Progress& progress) {
  size_t furthest = progress();
  for (int setbacks = 0;;) {
    try {
      return action();
    } catch (const HubInterrupted&) {
      const size_t reached = progress();
      setbacks = reached > furthest ? 0 : setbacks + 1;
      furthest = std::max(furthest, reached);
      if (setbacks == 3) throw;
      std::this_thread::sleep_for(setbacks * std::chrono::milliseconds(500));
    }
  }
}

// Files are stored in such an order that those checked here come after the optional ones.
bool is_whole(const fs::path& snapshot, ModelNeeds needs) {
  const auto has = [&](const std::string& file_name) { return fs::exists(snapshot / file_name); };
  if (!has(kConfigFile) || (needs.tokenizer && !has(kTokenizerFile))) return false;
  return !needs.weights || has(kWeightsFile) ||
         (has(kShardIndexFile) && std::ranges::all_of(read_shard_names(snapshot / kShardIndexFile), has));
}

class Download {
 public:
  Download(const HubName& name, const HubSettings& settings, const HubCache& cache)
      : name_(name), settings_(settings), cache_(cache), client_(settings, name.repository) {}

  // `can_wait` is false where a cached copy is the quicker answer to a failing network.
  fs::path run(ModelNeeds needs, bool can_wait) {
    const Lookup config =
        can_wait ? look_up(name_.revision, kConfigFile) : client_.look_up(name_.revision, kConfigFile);
    if (!config.file) {
      throw HubUnavailable("{} has no such model, or none with a {} at revision {}", settings_.endpoint,
                           kConfigFile, name_.revision);
    }
    commit_ = config.file->commit;
    snapshot_ = cache_.snapshot(commit_);
    fetch(kGenerationConfigFile);
    if (!fs::exists(snapshot_ / kConfigFile)) store({*config.file});
    // This also refuses an unsupported model before its weights are downloaded.
    if (read_config(snapshot_).vision) {
      for (const char* file_name : {kProcessorsFile, kPictureProcessorFile, kVideoProcessorFile})
        fetch(file_name);
    }
    if (needs.tokenizer) fetch_tokenizer();
    if (needs.weights) fetch_weights();
    // A revision moves on only to a commit that can be served offline as well as its last could.
    if ((needs.weights && needs.tokenizer) || !cache_.find_commit(name_.revision)) {
      cache_.remember_commit(name_.revision, commit_);
    }
    return snapshot_;
  }

 private:
  Lookup look_up(const std::string& revision, const std::string& file_name) {
    return persist([&] { return client_.look_up(revision, file_name); }, [] { return size_t{0}; });
  }

  // Adds the file to `wanted` unless the snapshot has it. Returns false if the commit has no such file.
  bool find(const std::string& file_name, std::vector<RemoteFile>& wanted) {
    if (fs::exists(snapshot_ / file_name)) return true;
    if (cache_.is_absent(commit_, file_name)) return false;
    const Lookup found = look_up(commit_, file_name);
    if (found.is_surely_absent) cache_.remember_absent(commit_, file_name);
    if (!found.file) return false;
    if (found.file->commit != commit_)
      throw HubUnavailable("the hub offers {} from another commit", file_name);
    wanted.push_back(*found.file);
    return true;
  }

  bool fetch(const std::string& file_name) {
    std::vector<RemoteFile> wanted;
    const bool exists = find(file_name, wanted);
    store(wanted);
    return exists;
  }

  void fetch_tokenizer() {
    fetch("tokenizer_config.json");
    fetch("chat_template.jinja");
    if (!fetch(kTokenizerFile)) {
      throw Error("{} has no {}, so it can serve only token ids (--skip-tokenizer-init)", name_.repository,
                  kTokenizerFile);
    }
  }

  void fetch_weights() {
    if (fetch(kWeightsFile)) return;
    if (!fetch(kShardIndexFile)) {
      throw Error("{} has neither {} nor {}: only safetensors weights are supported", name_.repository,
                  kWeightsFile, kShardIndexFile);
    }
    std::vector<RemoteFile> wanted;
    for (const std::string& shard : read_shard_names(snapshot_ / kShardIndexFile)) {
      if (!find(shard, wanted)) throw HubUnavailable("the hub lacks its shard {}", shard);
    }
    store(wanted);
  }

  void store(const std::vector<RemoteFile>& files) {
    if (files.empty()) return;
    size_t total_bytes = 0;
    size_t stored_bytes = 0;
    for (const RemoteFile& file : files) {
      total_bytes += file.size;
      stored_bytes += cache_.stored_bytes(file);
    }
    cache_.require_space(total_bytes - stored_bytes);
    if (files[0].name.ends_with(".safetensors")) {
      spdlog::info("Downloading {} of {} into {}", format_bytes(total_bytes - stored_bytes), name_.repository,
                   settings_.cache.string());
    }
    ProgressBar bar(files.size() == 1 ? files[0].name : fmt::format("{} shards", files.size()), total_bytes,
                    stored_bytes);

    std::atomic<size_t> next = 0;
    std::atomic<bool> has_failed = false;
    std::exception_ptr first_failure;
    const auto on_progress = [&](size_t bytes) {
      if (has_failed) throw Error("another download has failed");
      bar.advance(bytes);
    };
    const auto work = [&](bool is_caller) {
      try {
        std::optional<HubClient> own;
        HubClient& client = is_caller ? client_ : own.emplace(settings_, name_.repository);
        for (size_t i = next++; i < files.size() && !has_failed; i = next++) {
          persist([&] { cache_.store(files[i], client, on_progress); },
                  [&] { return cache_.stored_bytes(files[i]); });
        }
      } catch (...) {
        if (!has_failed.exchange(true)) first_failure = std::current_exception();
      }
    };
    {
      std::vector<std::jthread> others;
      while (others.size() + 1 < std::min(files.size(), kMaxConnections)) others.emplace_back(work, false);
      work(true);
    }
    if (first_failure) std::rethrow_exception(first_failure);
  }

  const HubName& name_;
  const HubSettings& settings_;
  const HubCache& cache_;
  HubClient client_;
  std::string commit_;
  fs::path snapshot_;
};

}  // namespace

fs::path download_model(const HubName& name, ModelNeeds needs, const HubSettings& settings) {
  const HubCache cache(settings.cache, name.repository);
  const std::optional<std::string> commit = cache.find_commit(name.revision);
  fs::path cached = commit ? cache.snapshot(*commit) : "";
  const bool is_cached = commit && is_whole(cached, needs);
  if (settings.offline) {
    if (is_cached) return cached;
    throw HubUnavailable("cannot get {}: HF_HUB_OFFLINE is set, and {} holds no whole copy of revision {}",
                         name.repository, settings.cache.string(), name.revision);
  }
  try {
    return Download(name, settings, cache).run(needs, !is_cached);
  } catch (const HubUnavailable& failure) {
    if (!is_cached) throw HubUnavailable("cannot get {}: {}", name.repository, failure.what());
    spdlog::warn("Using the cached copy of {} ({})", name.repository, failure.what());
    return cached;
  }
}

}  // namespace qwick
