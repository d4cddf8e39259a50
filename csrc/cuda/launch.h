// launch(kernel, grid, stream): on the GPU under nvcc, and otherwise on the host.
#pragma once

#ifndef __CUDACC__
#include "checks/host_launch.h"
#else

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/grid.h"

namespace sat::cuda {

template <class Kernel>
__global__ void __launch_bounds__(kMaxThreads)
    run_phases(const __grid_constant__ Kernel kernel, int64_t first_block, bool barriers) {
  extern __shared__ int4 shared[];
  const Thread thread{first_block + blockIdx.x,      static_cast<int>(threadIdx.x),
                      static_cast<int>(threadIdx.y), static_cast<int>(blockDim.x),
                      static_cast<int>(blockDim.y),  shared};
  typename Kernel::State state;
#pragma unroll
  for (int index = 0; index < Kernel::kPhases; ++index) {
    if (index > 0 && barriers) __syncthreads();
    kernel.phase(index, thread, state);
  }
}

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, void* stream) {
  constexpr int64_t kMaxBlocks = INT32_MAX;
  for (int64_t first = 0; first < grid.blocks; first += kMaxBlocks) {
    const auto blocks = static_cast<unsigned>(lesser(grid.blocks - first, kMaxBlocks));
    run_phases<<<blocks, dim3(grid.width, grid.height), grid.shared_bytes,
                 static_cast<cudaStream_t>(stream)>>>(kernel, first, grid.shared_bytes > 0);
    if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
      throw std::runtime_error(std::string("sat_ext's CUDA kernel did not start: ") +
                               cudaGetErrorString(error));
    }
  }
}

}  // namespace sat::cuda

#endif
