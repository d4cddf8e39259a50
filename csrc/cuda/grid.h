// A kernel is a struct whose threads go through numbered phases, with a barrier between phases if
// the block has shared memory:
//
//   static constexpr int kPhases;
//   struct State;  // a thread's registers from phase to phase
//   SAT_HD void phase(int index, const Thread&, State&) const;
//
// Written that way, the same source also runs on the host, under the sanitizers.
#pragma once

#include <cstring>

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

// Neighbouring elements that move in one access.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T lane[kWidth];
};

inline bool is_aligned(const void* data, size_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

template <class To, class From>
SAT_HD To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Left to itself, nvcc stores a pack of computed values one lane at a time.
template <class P>
SAT_HD void store_whole(P* to, const P& values) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(P) == 16) {
    const auto w = bits_as<uint4>(values);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
                 : "memory");
  } else if constexpr (sizeof(P) == 8) {
    const auto w = bits_as<uint2>(values);
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "r"(w.x),
                 "r"(w.y)
                 : "memory");
  } else
#endif
    *to = values;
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
