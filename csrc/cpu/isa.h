// The instruction sets for which the CPU kernels are compiled.
#pragma once

#if defined(__x86_64__) && defined(__GNUC__)
#define SAT_X86
#endif

namespace sat::cpu {

enum class Isa { baseline, avx2, avx512 };

inline Isa best_isa() {
#ifdef SAT_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::avx2;
#endif
  return Isa::baseline;
}

}  // namespace sat::cpu
