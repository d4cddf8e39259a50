#include "core/layout.h"

#include <algorithm>

namespace sat {
namespace {

constexpr int64_t kShortRow = 32;

bool extends_last(const Operand& operand, int64_t stride) {
  const int last = operand.rank - 1;
  return stride == operand.sizes[last] * operand.strides[last];
}

// Adds an outer dimension.
void append(Operand& operand, int64_t size, int64_t stride) {
  const int last = operand.rank - 1;
  if (operand.sizes[last] == 1) {
    operand.sizes[last] = size;
    operand.strides[last] = stride;
  } else if (extends_last(operand, stride)) {
    operand.sizes[last] *= size;
  } else {
    require(operand.rank < kMaxDims, "a tensor's strides do not merge into ", kMaxDims,
            " dimensions; make the arguments contiguous");
    operand.sizes[operand.rank] = size;
    operand.strides[operand.rank++] = stride;
  }
}

int64_t stride_of(const View& view, int dim) {
  return view.rank() == 0 || view.sizes[dim] == 1 ? 0 : view.strides[dim];
}

}  // namespace

Walk::Walk(const View& lead, int dims) {
  for (int from_end = 1; from_end <= dims; ++from_end) {
    const int64_t size = lead.sizes[lead.rank() - from_end];
    if (size > 1) dims_[count_++] = {from_end, size};
    positions_ *= size;
  }
  std::ranges::sort(dims_, dims_ + count_, {}, [&](Dim dim) {
    return std::pair(lead.strides[lead.rank() - dim.from_end], dim.from_end);
  });
}

Operand Walk::operand(const View& view) const {
  Operand operand{view.data, view.number, view.dtype};
  operand.row_stride = stride_of(view, 0);
  for (const Dim& dim : std::span(dims_, count_)) {
    append(operand, dim.size, stride_of(view, view.rank() - dim.from_end));
  }
  return operand;
}

void join_rows(int64_t& rows, int64_t& positions, std::initializer_list<Operand*> operands) {
  const auto joins = [](const Operand* operand) {
    return extends_last(*operand, operand->row_stride);
  };
  if (rows == 1 || (positions >= kShortRow && !std::ranges::all_of(operands, joins))) return;
  for (Operand* operand : operands) {
    append(*operand, rows, operand->row_stride);
    operand->row_stride = 0;
  }
  positions *= rows;
  rows = 1;
}

}  // namespace sat
