#pragma once

#include "checkpoint/config_file.h"
#include "checkpoint/tensor_source.h"

namespace qwick {

// Which format each dummy matrix has.
class DummyFormats {
 public:
  // `name` is that of a published mix, such as "Q4_K_M" or "gptq", or of one format. If it is empty the
  // config decides. Throws Error, listing them, for any other.
  DummyFormats(const ConfigFile& config, const std::string& name);

  WeightFormat of(const std::string& tensor, const Shape& shape, MatrixRole role) const;

  enum class Scope {
    kProjections,
    kFeedForward,  // of the main layers, less the shared expert
    kAllButRouters,
    kExperts,  // the routed ones; all else but routers takes the head's format
  };
  // Which layers' value and down projections get `finer`.
  enum class Finer { kNowhere, kAboutHalf, kValuesAndFirstEighth };
  struct Mix {
    std::string_view name;
    WeightFormat bulk = WeightFormat::kBf16;
    Scope scope = Scope::kProjections;
    WeightFormat head = bulk;
    Finer where = Finer::kNowhere;
    WeightFormat finer = bulk;
  };

 private:
  bool is_exempt(const std::string& tensor) const;
  WeightFormat in_gguf(const std::string& tensor, MatrixRole role) const;

  const ConfigFile& config_;
  Mix mix_;
};

}  // namespace qwick
