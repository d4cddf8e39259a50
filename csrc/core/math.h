// exp and log1p on the ranges that a softmax needs. libm's are calls, which stop a CPU loop from
// being vectorised, so the float versions are written out; both are good to a few ulps.
#pragma once

#include <bit>

#include "core/scalar.h"

namespace sat {

SAT_HD double exp_nonpositive(double x) { return std::exp(x); }
SAT_HD double log1p_nonnegative(double x) { return std::log1p(x); }

#ifdef __CUDA_ARCH__

// __expf without its detour for denormal results, which are 0 on the CPU too.
SAT_HD float exp_nonpositive(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
  return result;
}

SAT_HD float log1p_nonnegative(float x) { return log1pf(x); }

#else

// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. Results too small to be normal floats are 0.
SAT_HD float exp_nonpositive(float x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits of a sum
  const float shifted = x * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  const float series = 1 + r * (1 + r * (0.5f + r * tail));
  const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(shifted) << 23);
  return x < -87.f ? 0.f : series * power;
}

// 1 + x = 2^n m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
SAT_HD float log1p_nonnegative(float x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const float sum = 1 + x;
  const uint32_t exponent = (std::bit_cast<uint32_t>(sum) - kSqrtHalf) & 0xff800000;
  const float m = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) - exponent);
  const float n = static_cast<float>(static_cast<int32_t>(exponent) >> 23);
  const float s = (m - 1) / (m + 1), t = s * s;
  const float log_m = s * (2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9)))));
  const float lost = (x - (sum - 1)) / sum;  // what rounding 1 + x dropped
  return n * kLn2High + (log_m + (n * kLn2Low + lost));
}

#endif

}  // namespace sat
