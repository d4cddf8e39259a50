// What the build decided, kept inside the library so that the two cannot part. ctypes reads it.
#include "cpu/isa.h"

#define SAT_EXPORT extern "C" __attribute__((visibility("default")))

SAT_EXPORT const char* sat_ext_build_json() { return SAT_BUILD; }

SAT_EXPORT const char* sat_ext_cpu_isa() {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(sat::cpu::best_isa())];
}
