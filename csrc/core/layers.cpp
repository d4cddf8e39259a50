#include "core/layers.h"

#include <algorithm>

namespace sat {
namespace {

// Leaves room to count a row's elements, and a window's reach beyond it, in 32 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

void require_batch(const View& view, DType dtype) {
  require(view.rank() == 4, view.name, " must be [N, C, H, W], not ", view.sizes);
  require(view.dtype == dtype, view.name, " must have the dtype of the result");
  require(view.sizes[2] <= kMaxExtent && view.sizes[1] * view.sizes[3] <= kMaxExtent, view.name,
          " has too large images: ", view.sizes);
  int64_t stride = 1;
  for (const int d : {1, 3, 2, 0}) {
    require(view.empty() || view.sizes[d] == 1 || view.strides[d] == stride, view.name,
            " must be dense and channels-last");
    stride *= view.sizes[d];
  }
}

void* per_channel(const View& view, const View& batch) {
  if (!view.is_tensor) return nullptr;
  require(view.dtype == DType::f32 && view.rank() == 1 && view.sizes[0] == batch.sizes[1] &&
              (view.sizes[0] <= 1 || view.strides[0] == 1),
          view.name, " must be dense float32, with a value for each of ", batch.sizes[1],
          " channels");
  return view.data;
}

void* like_out(const View& view, const View& out) {
  if (!view.is_tensor) return nullptr;
  require_batch(view, out.dtype);
  require_same_shape(view, out);
  return view.data;
}

LayerPlan make_plan(LayerOp op, const View& out) {
  require(is_float(out.dtype) && out.dtype != DType::f64,
          "the layer ops take float32, bfloat16 or float16");
  require_batch(out, out.dtype);
  return {.op = op,
          .dtype = out.dtype,
          .images = out.empty() ? 0 : out.sizes[0],
          .height = static_cast<int>(out.sizes[2]),
          .width = static_cast<int>(out.sizes[3]),
          .channels = static_cast<int>(out.sizes[1]),
          .out = out.data};
}

void add_pooling(LayerPlan& plan, const View& whole, const View& pooled, const View& winners,
                 Pooling pooling) {
  require_batch(whole, plan.dtype);
  require_batch(pooled, plan.dtype);
  require_batch(winners, plan.dtype);
  require_same_shape(winners, pooled);
  require(std::ranges::equal(whole.sizes.first(2), pooled.sizes.first(2)), whole.name, " and ",
          pooled.name, " differ in images or channels: ", whole.sizes, " and ", pooled.sizes);
  const auto [size, stride, padding] = pooling;
  require(size.size() == 2 && stride.size() == 2 && padding.size() == 2,
          "size, stride and padding must be pairs");
  const auto window = [&](int d) {
    require(std::min(size[d], stride[d]) >= 1 && std::max(size[d], stride[d]) <= 15 &&
                padding[d] >= 0 && 2 * padding[d] <= size[d],
            "size and stride must be from 1 to 15, and padding at most half the size");
    const int64_t inputs = whole.sizes[2 + d], outputs = pooled.sizes[2 + d];
    require((outputs - 1) * stride[d] < inputs + padding[d], pooled.name, " of shape ",
            pooled.sizes, " has windows outside ", whole.sizes);
    return Window{int(size[d]), int(stride[d]), int(padding[d]), int(inputs), int(outputs)};
  };
  plan.down = window(0);
  plan.across = window(1);
  plan.winners = winners.data;
}

}  // namespace

bool LayerPlan::packs(int lanes) const {
  const auto aligned = [lanes](size_t item, std::initializer_list<void*> arrays) {
    const size_t bytes = pack_alignment(item * lanes);
    return std::ranges::all_of(arrays, [=](void* data) { return is_aligned(data, bytes); });
  };
  return channels % lanes == 0 &&
         aligned(dtype == DType::f32 ? 4 : 2, {out, x, grad, other, winners}) &&
         aligned(4, {scale, shift});
}

LayerPlan plan_scale_relu(const View& out, const View& x, const View& scale, const View& shift) {
  LayerPlan plan = make_plan(LayerOp::scale_relu, out);
  plan.x = like_out(x, out);
  plan.scale = per_channel(scale, out);
  plan.shift = per_channel(shift, out);
  require_writable({&out}, {&x, &scale, &shift});
  return plan;
}

LayerPlan plan_relu_backward(const View& out, const View& output, const View& grad,
                             const View& other, const View& scale) {
  LayerPlan plan = make_plan(LayerOp::relu_backward, out);
  plan.x = like_out(output, out);
  plan.grad = like_out(grad, out);
  plan.other = like_out(other, out);
  plan.scale = per_channel(scale, out);
  require_writable({&out}, {&output, &grad, &other, &scale});
  return plan;
}

LayerPlan plan_relu_max_pool(const View& out, const View& winners, const View& x, Pooling pooling) {
  LayerPlan plan = make_plan(LayerOp::max_pool, out);
  add_pooling(plan, x, out, winners, pooling);
  plan.x = x.data;
  require_writable({&out, &winners}, {&x});
  return plan;
}

LayerPlan plan_relu_max_pool_backward(const View& out, const View& winners, const View& grad,
                                      Pooling pooling) {
  LayerPlan plan = make_plan(LayerOp::max_pool_backward, out);
  add_pooling(plan, out, grad, winners, pooling);
  plan.grad = grad.data;
  require_writable({&out}, {&winners, &grad});
  return plan;
}

}  // namespace sat
