// Runs a CUDA grid on the host, one thread at a time. Shared memory is allocated to the byte and
// starts as NaNs, and a launch that a GPU would refuse fails.
#pragma once

#include <cstring>
#include <typeinfo>
#include <vector>

#include "checks/harness.h"
#include "cuda/grid.h"

namespace sat::cuda {

// Made for each kernel that is compiled, so that the checks can tell when one never ran.
template <class Kernel>
inline int& launches = checks::launch_counts()[typeid(Kernel).name()];

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, void*) {
  static_assert(sizeof(Kernel) <= 4000, "a kernel's parameters are limited to 4 KB");
  const int threads = grid.width * grid.height;
  checks::expect(grid.blocks > 0 && threads > 0 && threads <= kMaxThreads, "the block's size");
  checks::expect(grid.shared_bytes <= kMaxSharedBytes, "the size of shared memory");
  ++launches<Kernel>;

  std::vector<unsigned char> shared;
  std::vector<typename Kernel::State> states(threads);
  // Without barriers a thread may finish before the next one starts.
  const int stretch = grid.shared_bytes > 0 ? 1 : Kernel::kPhases;
  for (int64_t block = checks::schedule.first_of(grid.blocks); block < grid.blocks; ++block) {
    shared.assign(grid.shared_bytes, 0xff);
    std::memset(static_cast<void*>(states.data()), 0xff, threads * sizeof(states[0]));
    for (int first = 0; first < Kernel::kPhases; first += stretch) {
      for (int i = 0; i < threads; ++i) {
        const int id = checks::schedule.backwards ? threads - 1 - i : i;
        const Thread thread{block,      id % grid.width, id / grid.width,
                            grid.width, grid.height,     shared.data()};
        for (int index = first; index < first + stretch; ++index) {
          kernel.phase(index, thread, states[id]);
        }
      }
    }
  }
}

}  // namespace sat::cuda
