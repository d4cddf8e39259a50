// The launch of the sanitizer checks: on the host, and in the order that the harness asks for.
#pragma once

#include <typeinfo>

#include "checks/harness.h"
#include "checks/host_grid.h"

namespace sat::cuda {

// Made for each kernel that is compiled, so that the checks can tell when one never ran.
template <class Kernel>
inline int& launches = checks::launch_counts()[typeid(Kernel).name()];

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, void*) {
  checks::expect(is_valid(grid), "the size of the grid, its blocks and their shared memory");
  ++launches<Kernel>;
  run_on_host(kernel, grid, checks::schedule.first_of(grid.blocks), checks::schedule.backwards);
}

}  // namespace sat::cuda
