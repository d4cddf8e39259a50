// What the parts of the simulator share. The files in runtime/ take the place of CUDA's libraries:
// a card's memory is host memory, and work runs the moment that it is queued, or else is recorded
// into a graph. Torch's kernels are only counted here, and operators.cpp supplies their arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <mutex>

namespace simulator {

// probes.py reads these in this order, and explains them.
struct Counts {
  int64_t launches, captured, replayed, captures, replays, waits;
  int64_t uploads, downloads, allocations, peak_bytes;
};
extern "C" Counts simulator_counts;

// Guards the tables of memory and captures. It is never held while work runs, since work may need
// Python's lock.
std::unique_lock<std::recursive_mutex> lock();

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t fail(cudaError_t error);

// Cards and memory.

int current_card();
bool is_allocated(const void* address);

// Streams and graphs.

using Work = std::function<void()>;

// Runs the work now, or at each replay if the stream is being captured.
void enqueue(cudaStream_t stream, Work work);
bool is_capturing(cudaStream_t stream);
cudaError_t count_launch(cudaStream_t stream);
cudaError_t count_wait();

// For the calls that CUDA forbids during a capture: fails, and spoils the captures that forbid it.
cudaError_t check_no_capture();

// Kernels.

// While one exists, this thread runs an operator's host code for its checks, allocations and
// launches alone. What that code queues has no effect, since the CPU's kernel will do the work.
struct Rehearsal {
  Rehearsal();
  ~Rehearsal();
  static Rehearsal* current();

  Rehearsal* outer;
  const void* workspace = nullptr;  // That of cuBLAS, if it was used. A replay needs it too.
};

// Checks and counts a kernel's launch.
cudaError_t launch(cudaStream_t stream, dim3 grid = {}, dim3 block = {});

}  // namespace simulator
