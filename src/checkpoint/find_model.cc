#include "checkpoint/find_model.h"

#include "checkpoint/hub_download.h"
#include "checkpoint/model_file.h"

namespace qwick {
namespace {

namespace fs = std::filesystem;

// The program lies in a build folder at the top of the source tree.
fs::path find_tiny_model() {
  fs::path folder = fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "tiny-model" / "model";
  if (!fs::exists(folder / kConfigFile)) throw Error("the bundled tiny model is not at {}", folder.string());
  return folder;
}

}  // namespace

fs::path find_model(const std::string& name, ModelNeeds needs) try {
  if (!name.empty() && fs::exists(fs::path(name) / kConfigFile)) return name;
  if (name == "tiny") return find_tiny_model();
  if (fs::is_directory(name)) throw Error("the folder {} holds no model: it has no {}", name, kConfigFile);
  if (fs::exists(name)) {
    throw Error("{} is a file, but a model is a folder with {} and safetensors weights", name, kConfigFile);
  }
  const std::optional<HubName> hub_name = HubName::parse(name);
  if (!hub_name) {
    throw Error(
        R"(cannot find the model "{}": it is not a folder, "tiny" or a hub name like owner/name[@revision])",
        name);
  }
  return download_model(*hub_name, needs, HubSettings::from_environment());
} catch (const fs::filesystem_error& failure) {
  throw Error("cannot use {}: {}", failure.path1().string(), failure.code().message());
}

}  // namespace qwick
