// Runs a CUDA grid on the host, one thread at a time. Shared memory is allocated to the byte, and
// it and the threads' registers start as NaNs.
#pragma once

#include <cstring>
#include <vector>

#include "cuda/grid.h"

namespace sat::cuda {

// Whether every GPU would accept the launch.
inline bool is_valid(Grid grid) {
  const int threads = grid.width * grid.height;
  return grid.blocks > 0 && threads > 0 && threads <= kMaxThreads &&
         grid.shared_bytes <= kMaxSharedBytes;
}

template <class Kernel>
void run_on_host(const Kernel& kernel, Grid grid, int64_t first_block = 0, bool backwards = false) {
  static_assert(sizeof(Kernel) <= 32700, "a kernel's parameters are limited to 32 KB");
  const int threads = grid.width * grid.height;
  std::vector<unsigned char> shared;
  std::vector<typename Kernel::State> states(threads);
  // Without barriers a thread may finish before the next one starts.
  const int stretch = grid.shared_bytes > 0 ? 1 : Kernel::kPhases;
  for (int64_t block = first_block; block < grid.blocks; ++block) {
    shared.assign(grid.shared_bytes, 0xff);
    std::memset(static_cast<void*>(states.data()), 0xff, threads * sizeof(states[0]));
    for (int first = 0; first < Kernel::kPhases; first += stretch) {
      for (int i = 0; i < threads; ++i) {
        const int id = backwards ? threads - 1 - i : i;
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
