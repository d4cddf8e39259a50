// How a kernel reaches an operand: Dense for batches and Axis for parameters where they fit, and
// otherwise Strided. A cursor starts at a position of some row, and moves on `step` rows at a time.
#pragma once

#include "core/layout.h"
#include "cuda/grid.h"

namespace sat::cuda {

// Dense rows of a type that is known when compiling.
template <class T, int kWidth>
class Dense {
 public:
  using Values = Pack<float, kWidth>;
  // A load stays whole words until it is used. Unpacking halves would wait for it to arrive.
  using Raw = std::conditional_t<kWidth == 1, Pack<T, 1>, Pack<uint32_t, sizeof(T) * kWidth / 4>>;

  static bool fits(const Operand& operand) {
    return !operand.data ||
           (operand.dtype == dtype_of<T> && operand.dense() && operand.sizes[0] % kWidth == 0 &&
            operand.row_stride % kWidth == 0 && is_aligned(operand.data, sizeof(Raw)));
  }

  SAT_HD static Values unpack(Raw raw) {
    const auto items = bits_as<Pack<T, kWidth>>(raw);
    Values values;
    SAT_UNROLL
    for (int i = 0; i < kWidth; ++i) assign(values.lane[i], items.lane[i]);
    return values;
  }

  struct Cursor {
    T* items;
    int64_t stride;

    SAT_HD Raw load(int offset) const { return *reinterpret_cast<const Raw*>(items + offset); }

    // Returns the values as they were stored.
    SAT_HD Values store(int offset, Values values) const {
      Pack<T, kWidth> rounded;
      SAT_UNROLL
      for (int i = 0; i < kWidth; ++i) assign(rounded.lane[i], values.lane[i]);
      const Raw raw = bits_as<Raw>(rounded);
      store_whole(reinterpret_cast<Raw*>(items + offset), raw);
      return unpack(raw);
    }

    SAT_HD void advance() { items += stride; }
  };

  Dense(const Operand& operand)
      : data_(static_cast<T*>(operand.data)), row_stride_(operand.row_stride) {}

  SAT_HD Cursor cursor(int64_t row, int64_t position, int step = 0) const {
    return {data_ + row * row_stride_ + position, step * row_stride_};
  }

 private:
  T* data_;
  int64_t row_stride_;
};

// Division by a constant as a multiplication, for numbers below 2^31 (Granlund and Montgomery).
class Divisor {
 public:
  explicit Divisor(int64_t value = 1) : value_(static_cast<uint32_t>(value)) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    magic_ = static_cast<uint32_t>((((int64_t{1} << shift_) - value) << 32) / value + 1);
  }

  SAT_HD uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * magic_ >> 32) + n) >> shift_;
  }
  SAT_HD uint32_t remainder(uint32_t n) const { return n - quotient(n) * value_; }

 private:
  uint32_t value_, magic_, shift_ = 0;
};

// A number, or floats that vary by row and along one axis: per heap, channel, pixel or element.
template <int kWidth>
class Axis {
 public:
  static bool fits(const Operand& operand) {
    if (!operand.data) return true;
    int axes = 0;
    int64_t positions = 1;
    for (int d = 0; d < operand.rank; ++d) {
      axes += operand.strides[d] != 0;
      positions *= operand.sizes[d];
      if (operand.strides[d] * operand.sizes[d] > INT32_MAX) return false;
    }
    return operand.dtype == DType::f32 && (axes == 0 || (axes == 1 && positions <= INT32_MAX));
  }

  Axis(const Operand& operand)
      : data_(static_cast<const float*>(operand.data)),
        row_stride_(operand.row_stride),
        number_(static_cast<float>(operand.number)) {
    int64_t inner = 1;
    for (int d = 0; d < operand.rank; inner *= operand.sizes[d++]) {
      if (operand.strides[d] == 0) continue;
      stride_ = static_cast<uint32_t>(operand.strides[d]);
      inner_ = Divisor(inner);
      size_ = Divisor(operand.sizes[d]);
    }
  }

  SAT_HD Pack<float, kWidth> load(int64_t row, int64_t position) const {
    Pack<float, kWidth> values;
    if (stride_ == 0) {
      const float value = data_ ? data_[row * row_stride_] : number_;
      SAT_UNROLL
      for (int i = 0; i < kWidth; ++i) values.lane[i] = value;
    } else {
      const float* const items = data_ + row * row_stride_;
      SAT_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const uint32_t step = inner_.quotient(static_cast<uint32_t>(position) + i);
        values.lane[i] = items[size_.remainder(step) * stride_];
      }
    }
    return values;
  }

 private:
  const float* data_;
  int64_t row_stride_;
  float number_;
  uint32_t stride_ = 0;
  Divisor inner_, size_;
};

// Any float type and any strides, one element at a time.
template <class A>
class Strided {
 public:
  using Raw = Pack<A, 1>;

  SAT_HD static Raw unpack(Raw raw) { return raw; }

  struct Cursor {
    const Operand* operand;
    int64_t row, position;
    int step;

    SAT_HD Raw load(int offset) const { return {operand->get<A>(row, position + offset)}; }
    SAT_HD Raw store(int offset, Raw values) const {
      return {operand->set(row, position + offset, values.lane[0])};
    }
    SAT_HD void advance() { row += step; }
  };

  Strided(const Operand& operand) : operand_(operand) {}

  SAT_HD Cursor cursor(int64_t row, int64_t position, int step = 0) const {
    return {&operand_, row, position, step};
  }
  SAT_HD Raw load(int64_t row, int64_t position) const { return cursor(row, position).load(0); }

 private:
  Operand operand_;
};

}  // namespace sat::cuda
