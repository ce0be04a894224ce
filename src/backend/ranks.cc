#include "backend/ranks.h"

#include <algorithm>
#include <cstdlib>

#include "base/module.h"

namespace qwick {

int num_launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return std::max(std::atoi(value), 1);
  }
  return 1;
}

std::unique_ptr<Ranks> open_ranks() { return std::unique_ptr<Ranks>(open_module<Ranks*()>(kMpiModule)()); }

}  // namespace qwick
