// Vector code without -march=native: a plain loop is compiled once for each instruction set, and
// the best one that the processor has is chosen when it runs.
#pragma once

#include "core/scalar.h"
#include "cpu/isa.h"

#ifdef SAT_X86
#include <immintrin.h>
#endif

namespace sat::cpu {

// Not constant, so that the checks can run the lower ones too.
inline Isa isa = best_isa();

#ifdef SAT_X86
#define SAT_AVX2 __attribute__((target("avx2,fma,f16c"), flatten))
#define SAT_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"), flatten))

template <class F>
SAT_AVX2 auto on_avx2(F f) {
  return f();
}

template <class F>
SAT_AVX512 auto on_avx512(F f) {
  return f();
}
#endif

// Runs f, and all that it calls, compiled for the chosen instruction set.
template <class F>
auto vectorised(F f) {
#ifdef SAT_X86
  if (isa == Isa::avx512) return on_avx512(f);
  if (isa == Isa::avx2) return on_avx2(f);
#endif
  return f();
}

// body(i) for i in [0, n). Iterations must be independent; capture by value.
template <class F>
void simd_for(int64_t n, F body) {
  vectorised([=] {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) body(i);
  });
}

template <class To, class From>
void convert_n(To* to, const From* from, int64_t n) {
  simd_for(n, [=](int64_t i) { assign(to[i], from[i]); });
}

#ifdef SAT_X86
// Compilers do not find the fp16 conversion instructions by themselves.
SAT_AVX2 inline int64_t convert_f16c(float* to, const Half* from, int64_t n) {
  for (int64_t i = 0; i + 8 <= n; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
  return n / 8 * 8;
}

SAT_AVX2 inline int64_t convert_f16c(Half* to, const float* from, int64_t n) {
  for (int64_t i = 0; i + 8 <= n; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  return n / 8 * 8;
}

template <class To, class From>
  requires requires(To* to, const From* from) { convert_f16c(to, from, 0); }
void convert_n(To* to, const From* from, int64_t n) {
  for (int64_t i = isa == Isa::baseline ? 0 : convert_f16c(to, from, n); i < n; ++i) {
    assign(to[i], from[i]);
  }
}
#endif

}  // namespace sat::cpu
