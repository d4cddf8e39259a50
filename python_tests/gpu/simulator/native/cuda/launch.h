// Takes the place of csrc/cuda/launch.h: the kernel's own source runs on the host, when the
// simulated stream gets to it. As on a card, a graph keeps the kernel's parameters by value.
#pragma once

#include <functional>

#include "checks/host_grid.h"

namespace simulator {

// Defined in operators.cpp.
__attribute__((visibility("default"))) void launch_ours(void* stream, int64_t threads,
                                                        bool valid_grid,
                                                        std::function<void()> kernel);

}  // namespace simulator

namespace sat::cuda {

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, void* stream) {
  if (grid.blocks == 0) return;
  simulator::launch_ours(stream, grid.blocks * grid.width * grid.height, is_valid(grid),
                         [kernel, grid] { run_on_host(kernel, grid); });
}

}  // namespace sat::cuda
