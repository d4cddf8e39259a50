// The heap ops. Each is a choice of three stages, done for every position of every heap:
// sum the heap's gradients, update its perturbation, and apply that to its images.
#pragma once

#include "core/layout.h"

namespace sat {

template <class A>
SAT_HD A finite_or_zero(A value) {
  return std::abs(value) < A(INFINITY) ? value : A(0);
}

template <class A>
SAT_HD A clipped(A delta, A eps) {
  return clamp(delta, -eps, eps);
}

// Comparisons, unlike a division by |grad|, give a denormal gradient a full step and zero none.
template <class A>
SAT_HD A stepped(A delta, A grad, A step_size, A eps) {
  return clipped(delta + (grad > 0 ? step_size : grad < 0 ? -step_size : A(0)), eps);
}

template <class A>
SAT_HD A applied(A x, A delta, A low, A high) {
  return clamp(x + delta, low, high);
}

enum class HeapOp { sum, apply, sign_step, clip, step };

SAT_HD constexpr bool sums(HeapOp op) { return op != HeapOp::apply && op != HeapOp::clip; }
SAT_HD constexpr bool updates(HeapOp op) { return op != HeapOp::apply && op != HeapOp::sum; }
SAT_HD constexpr bool applies(HeapOp op) { return op == HeapOp::apply || op == HeapOp::step; }

struct HeapShape {
  int64_t rows = 0, sharedness = 1, heaps = 0, positions = 0;
  bool skip_nonfinite = true;

  SAT_HD int64_t begin(int64_t heap) const { return heap * sharedness; }
  SAT_HD int64_t end(int64_t heap) const { return lesser(begin(heap) + sharedness, rows); }
};

// Checked arguments, ready for any device. A plan without rows has nothing to do.
struct HeapPlan : HeapShape {
  HeapOp op;
  bool fp64 = false;
  Operand grad, x, x_adv;                    // a row for each image
  Operand delta, step_size, eps, low, high;  // a row for each heap; HeapOp::sum writes to delta
};

inline const View kUnused{"unused"};

struct HeapArguments {
  const View &delta, &grad = kUnused, &x = kUnused, &x_adv = kUnused;
  const View &step_size = kUnused, &eps = kUnused, &low = kUnused, &high = kUnused;
};

// `heaps` has a row for each heap of `batch`.
void require_heaps(const View& heaps, const View& batch, int64_t sharedness);
// Checks the parameters. `lead` has a row for each image, and its memory order is the one walked.
HeapPlan plan_rows(HeapOp op, const View& lead, int64_t sharedness, const HeapArguments& a);
// Without sharing, the heap ops treat every element alike, so rows can be joined into a long one.
HeapPlan joined(HeapPlan plan);

HeapPlan plan_heap_sum(const View& out, const View& grad, int64_t sharedness, bool skip_nonfinite);
HeapPlan plan_heap_apply(const View& out, const View& x, const View& delta, int64_t sharedness,
                         const View& low, const View& high);
HeapPlan plan_sign_step(const View& delta, const View& grad, const View& step_size,
                        const View& eps);
HeapPlan plan_linf_clip(const View& delta, const View& eps);
HeapPlan plan_heap_step(const View& delta, const View& x_adv, const View& x, const View& grad,
                        int64_t sharedness, const View& step_size, const View& eps, const View& low,
                        const View& high);

namespace cpu {
void run(const HeapPlan& plan);
}
namespace cuda {
void run(const HeapPlan& plan, void* stream);
}

}  // namespace sat
