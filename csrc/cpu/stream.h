// Vector loops over main memory. A heap's rows are far apart, so the processor cannot guess where
// the next loads go, and a batch that is larger than the cache is best written past it.
#pragma once

#include "cpu/simd.h"

namespace sat::cpu {

constexpr int64_t kLineBytes = 64, kChunk = 64;

// Outputs of this size, with the inputs beside them, would not stay in the last cache anyway.
constexpr size_t kUncachedBytes = 8 << 20;

// The address is computed as an integer, since the last loop looks at memory that need not exist.
template <class T>
void prefetch(const T* items, int64_t first, int64_t n) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(items) + first * sizeof(T);
  for (size_t byte = 0; byte < n * sizeof(T); byte += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
  }
}

// An array that a loop goes through, and where the next loop will start, in elements from `items`.
template <class T>
struct Source {
  const T* items;
  int64_t next;

  void prefetch_chunk(int64_t first, int64_t n, int64_t ahead_bytes) const {
    const int64_t ahead = first + lesser<int64_t>(ahead_bytes / sizeof(T), n);
    prefetch(items, ahead < n ? ahead : next + ahead - n, kChunk);
  }
};

template <class T>
void store_uncached(T* to, const T (&chunk)[kChunk]) {
#ifdef SAT_X86
  for (size_t i = 0; i < kChunk; i += sizeof(__m128i) / sizeof(T)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm_load_si128(reinterpret_cast<const __m128i*>(chunk + i)));
  }
#else
  convert_n(to, chunk, kChunk);
#endif
}

// A thread calls this once it has made its last uncached store.
inline void finish_uncached_stores() {
#ifdef SAT_X86
  _mm_sfence();
#endif
}

// out[i] = value(i) for i in [0, n), prefetching the sources on the way.
template <class T, class F, class... U>
void stream(T* out, int64_t n, bool uncached, F value, Source<U>... sources) {
  constexpr int64_t kAheadBytes = sizeof...(U) > 2 ? 2048 : 6144;
  vectorised([=] {
    const auto fill = [=](T* to, int64_t first, int64_t count) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) assign(to[i], value(first + i));
    };
    // Uncached stores must fill whole lines.
    const int64_t to_line = -reinterpret_cast<uintptr_t>(out) % kLineBytes / sizeof(T);
    int64_t i = uncached ? lesser(to_line, n) : 0;
    fill(out, 0, i);
    for (; i + kChunk <= n; i += kChunk) {
      (sources.prefetch_chunk(i, n, kAheadBytes), ...);
      if (uncached) {
        alignas(kLineBytes) T chunk[kChunk];
        fill(chunk, i, kChunk);
        store_uncached(out + i, chunk);
      } else {
        fill(out + i, i, kChunk);
      }
    }
    fill(out + i, i, n - i);
  });
}

}  // namespace sat::cpu
