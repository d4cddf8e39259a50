// A kernel is a struct whose threads go through numbered phases, with a barrier between phases if
// the block has shared memory:
//
//   static constexpr int kPhases;
//   struct State;  // a thread's registers from phase to phase
//   SAT_HD void phase(int index, const Thread&, State&) const;
//
// Written that way, the same source also runs on the host, under the sanitizers.
#pragma once

#include "core/pack.h"
#include "core/scalar.h"

#ifdef __CUDA_ARCH__
#include <cuda_pipeline_primitives.h>
#endif

namespace sat::cuda {

constexpr int kMaxThreads = 256;
constexpr int kMaxSharedBytes = 48 * 1024;  // what every card gives without being asked

struct Grid {
  int64_t blocks;
  int width, height;  // of a block, in threads
  int shared_bytes;
};

struct Thread {
  int64_t block;
  int x, y, width, height;
  void* shared;
};

// How many threads split a heap's rows. It depends on the shape alone, not on the card, so that
// every card adds in the same order.
inline int count_slices(int64_t columns, int64_t sharedness) {
  constexpr int kMaxSlices = 32;
  constexpr int64_t kOneWave = 1 << 16, kManyWaves = 1 << 19;  // threads, on a large card
  int slices = 1;
  while (slices < kMaxSlices && columns * slices < kManyWaves) {
    // Once the card is full, more slices only even out the last wave: keep each worth its barrier.
    const int min_rows = columns * slices < kOneWave ? 2 : 8;
    if (2 * slices * min_rows > sharedness) break;
    slices *= 2;
  }
  return slices;
}

// From global to shared memory without passing through registers; await_copies() completes it.
template <class P>
SAT_HD void copy_async(P* to, const P* from) {
#ifdef __CUDA_ARCH__
  __pipeline_memcpy_async(to, from, sizeof(P));
#else
  *to = *from;
#endif
}

SAT_HD void await_copies() {
#ifdef __CUDA_ARCH__
  __pipeline_commit();
  __pipeline_wait_prior(0);
#endif
}

}  // namespace sat::cuda
