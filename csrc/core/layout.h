// One description of strided memory for all kernels.
//
// A kernel sees each argument as rows (the first dimension) of positions (the last ones, flattened
// in the memory order of one leading tensor). So contiguous and channels-last batches are the same
// case, dense rows, and broadcasting is a stride of zero.
#pragma once

#include "core/view.h"

namespace sat {

// Counted after merging, so only a tensor of a higher rank with shuffled strides can exceed it.
constexpr int kMaxDims = 16;

struct Operand {
  void* data = nullptr;  // null: `number` everywhere
  double number = 0;
  DType dtype = DType::f32;
  int rank = 1;
  int64_t row_stride = 0;
  int64_t sizes[kMaxDims] = {1}, strides[kMaxDims] = {0};  // innermost first

  SAT_HD bool dense() const { return rank == 1 && strides[0] == 1; }
  SAT_HD bool uniform() const { return rank == 1 && strides[0] == 0; }

  // Of a position within its row. With `first`, the position counts in that dimension's steps.
  SAT_HD int64_t offset(int64_t position, int first = 0) const {
    int64_t total = 0;
    SAT_NO_UNROLL
    for (int d = first; d < rank - 1; ++d) {
      const int64_t outer = position / sizes[d];
      total += (position - outer * sizes[d]) * strides[d];
      position = outer;
    }
    return total + position * strides[rank - 1];
  }

  SAT_HD int64_t index(int64_t row, int64_t position) const {
    return row * row_stride + offset(position);
  }

  template <class A>
  SAT_HD A get(int64_t row, int64_t position) const {
    if (!data) return static_cast<A>(number);
    const int64_t i = index(row, position);
    return with_floats(dtype, data, [i](auto* items) { return convert<A>(items[i]); });
  }

  // Returns the value as it was stored, rounded to the operand's type.
  template <class A>
  SAT_HD A set(int64_t row, int64_t position, A value) const {
    const int64_t i = index(row, position);
    return with_floats(dtype, data, [=](auto* items) {
      assign(items[i], value);
      return convert<A>(items[i]);
    });
  }
};

// The order in which to visit the last `dims` dimensions of a non-empty tensor.
class Walk {
 public:
  Walk(const View& lead, int dims);

  int64_t positions() const { return positions_; }
  Operand operand(const View& view) const;

 private:
  struct Dim {
    int from_end;
    int64_t size;
  };
  Dim dims_[64];  // those longer than 1, so no more than an element count has bits
  int count_ = 0;
  int64_t positions_ = 1;
};

// For independent rows: makes one long row of them, where that costs nothing or they are short.
void join_rows(int64_t& rows, int64_t& positions, std::initializer_list<Operand*> operands);

}  // namespace sat
