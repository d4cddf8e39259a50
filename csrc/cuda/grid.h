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
