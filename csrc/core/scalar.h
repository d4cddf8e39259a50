// Element types, and the scalar functions that every kernel shares.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define SAT_HD __host__ __device__ __forceinline__
#else
#define SAT_HD inline
#endif

#ifdef __CUDA_ARCH__
#define SAT_UNROLL _Pragma("unroll")
#define SAT_UNROLL_4 _Pragma("unroll 4")
#define SAT_NO_UNROLL _Pragma("unroll 1")
#else
#define SAT_UNROLL
#define SAT_UNROLL_4
#define SAT_NO_UNROLL
#endif

namespace sat {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

enum class DType : int8_t { f32, f64, f16, bf16, i64, i32, i16, u8, other };

SAT_HD bool is_float(DType dtype) { return dtype <= DType::bf16; }

template <class T>
constexpr DType dtype_of = std::is_same_v<T, float>      ? DType::f32
                           : std::is_same_v<T, double>   ? DType::f64
                           : std::is_same_v<T, Half>     ? DType::f16
                           : std::is_same_v<T, BFloat16> ? DType::bf16
                                                         : DType::other;

// The type in which arithmetic on T is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls f with `data` cast to the type it points to.
template <class F>
SAT_HD auto with_floats(DType dtype, void* data, F f) {
  if (dtype == DType::f32) return f(static_cast<float*>(data));
  if (dtype == DType::bf16) return f(static_cast<BFloat16*>(data));
  if (dtype == DType::f16) return f(static_cast<Half*>(data));
  return f(static_cast<double*>(data));
}

template <class F>
SAT_HD auto with_integers(DType dtype, void* data, F f) {
  if (dtype == DType::i64) return f(static_cast<int64_t*>(data));
  if (dtype == DType::u8) return f(static_cast<uint8_t*>(data));
  if (dtype == DType::i32) return f(static_cast<int32_t*>(data));
  return f(static_cast<int16_t*>(data));
}

// Half-precision types convert through float, as they do in PyTorch.
template <class To, class From>
SAT_HD To convert(From value) {
  if constexpr (std::is_arithmetic_v<To> && std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return To(static_cast<float>(value));
  }
}

template <class To, class From>
SAT_HD void assign(To& to, From value) {
  to = convert<To>(value);
}

// The value as a tensor of that type would hold it.
SAT_HD double rounded(double value, DType dtype) {
  return with_floats(dtype, nullptr, [=](auto* item) {
    return convert<double>(convert<std::remove_pointer_t<decltype(item)>>(value));
  });
}

// Both return `a` when it is NaN, and each compiles to one x86 instruction.
template <class T>
SAT_HD T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SAT_HD T greater(T a, T b) {
  return b > a ? b : a;
}

template <class T>
SAT_HD T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

SAT_HD int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

}  // namespace sat
