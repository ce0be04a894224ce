#pragma once

#include "engine/engine_load.h"

namespace qwick {

// Times how long an engine has had work and finished none. It counts its own calls rather than read a clock,
// so a process that was suspended is not taken for a stuck one.
class Watchdog {
 public:
  // To be called once a second.
  void watch(const EngineLoad& load) {
    stuck_seconds_ = is_stuck(load) ? stuck_seconds_ + 1 : 0;
    last_ = load;
  }

  int stuck_seconds(const EngineLoad& load) const { return is_stuck(load) ? stuck_seconds_ : 0; }

 private:
  bool is_stuck(const EngineLoad& load) const {
    return load.has_work && last_.has_work && load.num_turns == last_.num_turns;
  }

  EngineLoad last_;
  int stuck_seconds_ = 0;
};

}  // namespace qwick
