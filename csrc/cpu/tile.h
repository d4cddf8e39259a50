// Gives a vector loop plain arrays, whatever an operand's type and strides: the operand's own
// memory where that is dense, and otherwise a copy that stays in the cache.
#pragma once

#include "core/layout.h"
#include "cpu/simd.h"

namespace sat::cpu {

// Consecutive positions of one row.
struct Tile {
  int64_t row, begin, size;

  Tile in_row(int64_t other) const { return {other, begin, size}; }
};

constexpr int64_t kShortRun = 16;

// Calls f(i, step, offset, stride, n) for pieces of the tile that are evenly spaced in memory:
// element i + k * step of the tile lies at offset + k * stride, for k < n.
template <class F>
void for_each_run(const Operand& operand, Tile tile, F f) {
  // A short innermost dimension, such as three channels, is taken one index at a time.
  const int dim = operand.rank > 1 && operand.sizes[0] < kShortRun;
  const int64_t step = dim ? operand.sizes[0] : 1;
  for (int64_t first = 0; first < lesser(step, tile.size); ++first) {
    const int64_t start = tile.begin + first;
    const int64_t base = tile.row * operand.row_stride + start % step * operand.strides[0];
    const int64_t count = ceil_div(tile.size - first, step);
    for (int64_t done = 0, n; done < count; done += n) {
      const int64_t position = start / step + done;
      n = lesser(count - done, operand.sizes[dim] - position % operand.sizes[dim]);
      f(first + done * step, step, base + operand.offset(position, dim), operand.strides[dim], n);
    }
  }
}

template <class To, class From>
void copy_run(To* to, int64_t to_step, const From* from, int64_t from_step, int64_t n) {
  if (to_step == 1 && from_step == 1) return convert_n(to, from, n);
  if (to_step == 1 && from_step == 0) {
    return simd_for(n, [to, value = convert<To>(*from)](int64_t i) { to[i] = value; });
  }
  for (int64_t i = 0; i < n; ++i) assign(to[i * to_step], from[i * from_step]);
}

// `items` is the operand's data, or a plane of it.
template <class A, class T>
void gather(A* to, const T* items, const Operand& operand, Tile tile) {
  for_each_run(operand, tile, [=](int64_t i, int64_t step, int64_t at, int64_t stride, int64_t n) {
    copy_run(to + i, step, items + at, stride, n);
  });
}

template <class A, class T>
void scatter(T* items, const Operand& operand, Tile tile, const A* from) {
  for_each_run(operand, tile, [=](int64_t i, int64_t step, int64_t at, int64_t stride, int64_t n) {
    copy_run(items + at, stride, from + i, step, n);
  });
}

template <class A>
A* load(const Operand& operand, Tile tile, A* buffer) {
  if (!operand.data) {
    copy_run(buffer, 1, &operand.number, 0, tile.size);
  } else {
    with_floats(operand.dtype, operand.data,
                [&](auto* items) { gather(buffer, items, operand, tile); });
  }
  return buffer;
}

template <class A>
void store(const Operand& operand, Tile tile, const A* buffer) {
  with_floats(operand.dtype, operand.data,
              [&](auto* items) { scatter(items, operand, tile, buffer); });
}

// The tile in the operand's own memory if that is an array of T, and otherwise null.
template <class T>
T* in_place(const Operand& operand, Tile tile) {
  if (!operand.dense() || operand.dtype != dtype_of<T>) return nullptr;
  return static_cast<T*>(operand.data) + tile.row * operand.row_stride + tile.begin;
}

// Calls f on the operand's own memory if stream() can convert that to type A as it goes.
template <class A, class F>
bool try_in_place(const Operand& operand, Tile tile, F f) {
  if (A* items = in_place<A>(operand, tile)) return f(items), true;
  if constexpr (std::is_same_v<A, float>) {
    if (BFloat16* items = in_place<BFloat16>(operand, tile)) return f(items), true;
    if (Half* items = in_place<Half>(operand, tile)) return f(items), true;
  }
  return false;
}

template <class A, class F>
void read(const Operand& operand, Tile tile, A* buffer, F f) {
  if (!try_in_place<A>(operand, tile, f)) f(load(operand, tile, buffer));
}

template <class A, class F>
void write(const Operand& operand, Tile tile, A* buffer, F f) {
  if (try_in_place<A>(operand, tile, f)) return;
  f(buffer);
  store(operand, tile, buffer);
}

template <class A>
struct Constant {
  A value;

  A operator[](int64_t) const { return value; }
};

// A number or a broadcast tensor as an array, filled again only when a tile sees other values.
template <class A, int64_t kCapacity>
class Parameter {
 public:
  explicit Parameter(const Operand& operand) : operand_(operand) {
    int varying = operand.rank;
    while (varying > 0 && operand.strides[varying - 1] == 0) --varying;
    for (int d = 0; d < varying; ++d) period_ *= operand.sizes[d];
  }

  bool is_constant(Tile tile) const {
    return operand_.strides[0] == 0 &&
           (period_ == 1 || tile.begin % operand_.sizes[0] + tile.size <= operand_.sizes[0]);
  }

  Constant<A> first(Tile tile) const { return {operand_.get<A>(tile.row, tile.begin)}; }

  const A* operator()(Tile tile) {
    if (const A* items = in_place<A>(operand_, tile)) return items;
    const Tile key{operand_.row_stride ? tile.row : 0, tile.begin % period_, tile.size};
    if (key.row != held_.row || key.begin != held_.begin || key.size > held_.size) {
      load(operand_, held_ = key, values_);
    }
    return values_;
  }

 private:
  const Operand& operand_;
  int64_t period_ = 1;
  Tile held_{0, 0, 0};
  alignas(64) A values_[kCapacity];
};

// Calls f with something to index for each parameter. Constants stay in registers.
template <class F, class... Parameters>
void with_values(Tile tile, F f, Parameters&... parameters) {
  if ((parameters.is_constant(tile) && ...)) return f(parameters.first(tile)...);
  f(parameters(tile)...);
}

}  // namespace sat::cpu
