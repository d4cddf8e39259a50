#include "core/heap.h"

#include <algorithm>

namespace sat {

void require_heaps(const View& heaps, const View& batch, int64_t sharedness) {
  require(sharedness >= 1, "sharedness must be at least 1, not ", sharedness);
  require(batch.rank() >= 1, batch.name, " needs a batch dimension");
  const int64_t count = ceil_div(batch.sizes[0], sharedness);
  require(heaps.rank() == batch.rank() && heaps.sizes[0] == count &&
              std::ranges::equal(heaps.sizes.subspan(1), batch.sizes.subspan(1)),
          heaps.name, " has shape ", heaps.sizes, " but ", batch.name, " of shape ", batch.sizes,
          " at sharedness ", sharedness, " makes ", count, " heaps of shape ",
          batch.sizes.subspan(1));
}

HeapPlan plan_rows(HeapOp op, const View& lead, int64_t sharedness, const HeapArguments& a) {
  for (const View* view : {&a.step_size, &a.eps, &a.low, &a.high}) {
    require_broadcasts(*view, a.delta);
  }
  require(a.eps.number >= 0, "eps must be at least 0, not ", a.eps.number);
  require(a.low.is_tensor || a.high.is_tensor || a.low.number <= a.high.number,
          "bounds must be (low, high), not (", a.low.number, ", ", a.high.number, ")");

  HeapPlan plan{};
  plan.op = op;
  if (lead.empty()) return plan;
  const Walk walk(lead, lead.rank() - 1);
  plan.rows = lead.rank() ? lead.sizes[0] : 1;
  plan.sharedness = lesser(sharedness, plan.rows);
  plan.positions = walk.positions();
  plan.grad = walk.operand(a.grad);
  plan.x = walk.operand(a.x);
  plan.x_adv = walk.operand(a.x_adv);
  plan.delta = walk.operand(a.delta);
  plan.step_size = walk.operand(a.step_size);
  plan.eps = walk.operand(a.eps);
  plan.low = walk.operand(a.low);
  plan.high = walk.operand(a.high);
  plan.heaps = ceil_div(plan.rows, plan.sharedness);
  for (const View* view : {&a.delta, &a.grad, &a.x, &a.x_adv}) {
    plan.fp64 |= view->dtype == DType::f64;
  }
  return plan;
}

HeapPlan joined(HeapPlan plan) {
  if (plan.rows > 0 && plan.sharedness == 1) {
    join_rows(plan.rows, plan.positions,
              {&plan.grad, &plan.x, &plan.x_adv, &plan.delta, &plan.step_size, &plan.eps, &plan.low,
               &plan.high});
    plan.heaps = plan.rows;
  }
  return plan;
}

HeapPlan plan_heap_sum(const View& out, const View& grad, int64_t sharedness, bool skip_nonfinite) {
  require_floats({&grad, &out});
  require_heaps(out, grad, sharedness);
  require_writable({&out}, {&grad});
  HeapPlan plan = joined(plan_rows(HeapOp::sum, grad, sharedness, {.delta = out, .grad = grad}));
  plan.skip_nonfinite = skip_nonfinite;
  return plan;
}

HeapPlan plan_heap_apply(const View& out, const View& x, const View& delta, int64_t sharedness,
                         const View& low, const View& high) {
  require_floats({&x, &delta, &out, &low, &high});
  require_heaps(delta, x, sharedness);
  require_same_shape(out, x);
  require_writable({&out}, {&x, &delta, &low, &high});
  return joined(plan_rows(HeapOp::apply, out, sharedness,
                          {.delta = delta, .x = x, .x_adv = out, .low = low, .high = high}));
}

HeapPlan plan_sign_step(const View& delta, const View& grad, const View& step_size,
                        const View& eps) {
  require_floats({&delta, &grad, &step_size, &eps});
  require_same_shape(grad, delta);
  require_writable({&delta}, {&grad, &step_size, &eps});
  return joined(plan_rows(HeapOp::sign_step, delta, 1,
                          {.delta = delta, .grad = grad, .step_size = step_size, .eps = eps}));
}

HeapPlan plan_linf_clip(const View& delta, const View& eps) {
  require_floats({&delta, &eps});
  require_writable({&delta}, {&eps});
  return joined(plan_rows(HeapOp::clip, delta, 1, {.delta = delta, .eps = eps}));
}

HeapPlan plan_heap_step(const View& delta, const View& x_adv, const View& x, const View& grad,
                        int64_t sharedness, const View& step_size, const View& eps, const View& low,
                        const View& high) {
  require_floats({&delta, &x_adv, &x, &grad, &step_size, &eps, &low, &high});
  require_heaps(delta, x, sharedness);
  require_same_shape(x_adv, x);
  require_same_shape(grad, x);
  require_writable({&delta, &x_adv}, {&x, &grad, &step_size, &eps, &low, &high});
  return joined(plan_rows(HeapOp::step, x_adv, sharedness,
                          {delta, grad, x, x_adv, step_size, eps, low, high}));
}

}  // namespace sat
