// Moving several elements at once.
#pragma once

#include <cstring>

#include "core/scalar.h"

namespace sat {

// No single access of a GPU is wider than 16 bytes, so no pack needs more alignment.
constexpr size_t pack_alignment(size_t bytes) { return bytes < 16 ? bytes : 16; }

// Neighbouring elements that move together.
template <class T, int kWidth>
struct alignas(pack_alignment(sizeof(T) * kWidth)) Pack {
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

}  // namespace sat
