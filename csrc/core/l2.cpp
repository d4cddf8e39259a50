#include "core/l2.h"

#include <algorithm>

namespace sat {
namespace {

// Each heap has room for one part's Moments, and the heaps share out the spare room.
constexpr int64_t kPartBytes = 64, kSpareParts = 2048;
static_assert(sizeof(Moments<double>) <= kPartBytes);

void require_per_heap(const View& view, const View& delta) {
  require_broadcasts(view, delta);
  require(view.rank() == 0 || std::ranges::count(view.sizes.subspan(1), 1) == view.rank() - 1,
          view.name, " has shape ", view.sizes,
          " but an l2 ball has one value for each heap; use scale to vary it within a heap");
}

}  // namespace

int64_t l2_workspace_size(int64_t heaps, int64_t sum_bytes) {
  return (heaps + kSpareParts) * kPartBytes + sum_bytes;
}

L2Plan plan_l2(const View& delta, const View& x_adv, const View& workspace, const View& x,
               const View& grad, int64_t sharedness, const View& scale, const View& step_size,
               const View& eps, const View& low, const View& high) {
  require_floats({&delta, &x_adv, &x, &grad, &scale, &step_size, &eps, &low, &high});
  require(delta.rank() >= 1, "delta needs a batch dimension");
  require(x_adv.is_tensor == x.is_tensor, "x and x_adv go together");
  require(x.is_tensor || sharedness == 1, "sharedness must be 1 without images");
  if (x.is_tensor) {
    require_heaps(delta, x, sharedness);
    require_same_shape(x_adv, x);
  }
  if (x.is_tensor || grad.is_tensor) require_same_shape(grad, x.is_tensor ? x : delta);
  require_broadcasts(scale, delta);
  require_per_heap(step_size, delta);
  require_per_heap(eps, delta);
  require(std::isfinite(step_size.number), "step_size must be finite, not ", step_size.number);
  require(workspace.dtype == DType::u8 && workspace.rank() == 1 && workspace.strides[0] == 1 &&
              is_aligned(workspace.data, 16),
          "the workspace must be aligned, contiguous bytes");
  require_writable({&delta, &x_adv, &workspace},
                   {&x, &grad, &scale, &step_size, &eps, &low, &high});

  const View& lead = x.is_tensor ? x_adv : delta;
  const HeapOp op = x.is_tensor ? HeapOp::step : grad.is_tensor ? HeapOp::sign_step : HeapOp::clip;
  L2Plan plan{plan_rows(op, lead, sharedness, {delta, grad, x, x_adv, step_size, eps, low, high})};
  if (plan.rows == 0) return plan;
  plan.scale = Walk(lead, lead.rank() - 1).operand(scale);
  plan.moments = workspace.data;
  plan.max_parts = 1 + kSpareParts / plan.heaps;
  plan.sum = plan.grad;
  int64_t sum_bytes = 0;
  if (plan.sharedness > 1) {
    plan.sum = {.data = static_cast<char*>(workspace.data) + l2_workspace_size(plan.heaps, 0),
                .dtype = plan.fp64 ? DType::f64 : DType::f32,
                .row_stride = plan.positions,
                .sizes = {plan.positions},
                .strides = {1}};
    sum_bytes = plan.heaps * plan.positions * (plan.fp64 ? 8 : 4);
  }
  require(workspace.sizes[0] >= l2_workspace_size(plan.heaps, sum_bytes),
          "the workspace is too small");
  return plan;
}

}  // namespace sat
