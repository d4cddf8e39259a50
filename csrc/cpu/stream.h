// Vector loops over main memory. A heap's rows are far apart, so the processor cannot guess where
// the next loads go, and a batch that is larger than the cache is best written past it.
#pragma once

#include <utility>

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

// Up to a chunk of a source, in a type that a vector loop can convert. fp16 is not one.
template <class T>
const T* widened(const T* items, int64_t, float*) {
  return items;
}

inline const float* widened(const Half* items, int64_t n, float* buffer) {
  convert_n(buffer, items, n);
  return buffer;
}

template <class T, class... U>
void fill(T* out, int64_t first, int64_t n, auto value, const U*... items) {
  if constexpr (std::is_same_v<T, Half>) {
    float wide[kChunk];
    fill(wide, first, n, value, items...);
    convert_n(out, wide, n);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) assign(out[i], value(first + i, items[i]...));
  }
}

// For stream()'s `uncached`. Unlike `false`, it spares the compiler the loops that will never run.
constexpr std::false_type kCached;

// out[i] = value(i, sources[i]...) for i in [0, n), prefetching the sources on the way.
template <class T, class... U>
void stream(T* out, int64_t n, auto uncached, auto value, Source<U>... sources) {
  constexpr int64_t kAheadBytes = sizeof...(U) > 2 ? 2048 : 6144;
  // Four wide rows at once keep enough loads in flight by themselves.
  constexpr bool kPrefetch = (sizeof(U) + ...) < 16;
  vectorised([=] {
    const auto piece = [=](T* to, int64_t first, int64_t count) {
      float buffers[sizeof...(U)][kChunk];
      [&]<size_t... k>(std::index_sequence<k...>) {
        fill(to, first, count, value, widened(sources.items + first, count, buffers[k])...);
      }(std::index_sequence_for<U...>());
    };
    // Uncached stores must fill whole lines.
    const int64_t to_line =
        uncached ? -reinterpret_cast<uintptr_t>(out) % kLineBytes / sizeof(T) : 0;
    const int64_t head = lesser(to_line, n);
    int64_t i = head;
    for (; uncached && i + kChunk <= n; i += kChunk) {
      (sources.prefetch_chunk(i, n, kAheadBytes), ...);
      alignas(kLineBytes) T chunk[kChunk];
      piece(chunk, i, kChunk);
      store_uncached(out + i, chunk);
    }
    for (; i + kChunk <= n; i += kChunk) {
      if (kPrefetch) (sources.prefetch_chunk(i, n, kAheadBytes), ...);
      piece(out + i, i, kChunk);
    }
    // Both ragged ends go through one copy of the loop, which is the costliest to compile.
#pragma GCC unroll 1
    for (int ends = head > 0 ? 2 : 1; ends > 0; --ends) {
      const int64_t first = ends == 2 ? 0 : i;
      piece(out + first, first, ends == 2 ? head : n - i);
    }
  });
}

}  // namespace sat::cpu
