// From each schema to a checked plan. Device::run(plan, tensor) runs it where the tensor is.
#pragma once

#include <vector>

#include "bindings/tensor.h"
#include "core/cross_entropy.h"
#include "core/fold.h"
#include "core/heap.h"
#include "core/l2.h"
#include "core/layers.h"

namespace sat::bindings {

template <class Device>
struct Ops {
  static void heap_sum_out(Tensor out, Tensor grad, int64_t sharedness, bool skip_nonfinite) {
    Device::run(plan_heap_sum(output("out", out), input("grad", grad), sharedness, skip_nonfinite),
                out);
  }

  static void heap_apply_out(Tensor out, Tensor x, Tensor delta, int64_t sharedness,
                             MaybeTensor low_tensor, double low, MaybeTensor high_tensor,
                             double high) {
    Device::run(
        plan_heap_apply(output("out", out), input("x", x), input("delta", delta), sharedness,
                        input("bounds[0]", low_tensor, low), input("bounds[1]", high_tensor, high)),
        out);
  }

  static void sign_step_(Tensor delta, Tensor grad, MaybeTensor step_size_tensor, double step_size,
                         MaybeTensor eps_tensor, double eps) {
    Device::run(plan_sign_step(output("delta", delta), input("grad", grad),
                               input("step_size", step_size_tensor, step_size),
                               input("eps", eps_tensor, eps)),
                delta);
  }

  static void linf_clip_(Tensor delta, MaybeTensor eps_tensor, double eps) {
    Device::run(plan_linf_clip(output("delta", delta), input("eps", eps_tensor, eps)), delta);
  }

  static void heap_step_(Tensor delta, Tensor x_adv, Tensor x, Tensor grad, int64_t sharedness,
                         MaybeTensor step_size_tensor, double step_size, MaybeTensor eps_tensor,
                         double eps, MaybeTensor low_tensor, double low, MaybeTensor high_tensor,
                         double high) {
    Device::run(plan_heap_step(output("delta", delta), output("x_adv", x_adv), input("x", x),
                               input("grad", grad), sharedness,
                               input("step_size", step_size_tensor, step_size),
                               input("eps", eps_tensor, eps), input("bounds[0]", low_tensor, low),
                               input("bounds[1]", high_tensor, high)),
                delta);
  }

  static void l2_move_(Tensor delta, MaybeTensor x_adv, Tensor workspace, MaybeTensor x,
                       MaybeTensor grad, int64_t sharedness, MaybeTensor scale,
                       MaybeTensor step_size_tensor, double step_size, MaybeTensor eps_tensor,
                       double eps, MaybeTensor low_tensor, double low, MaybeTensor high_tensor,
                       double high) {
    Device::run(
        plan_l2(output("delta", delta), output("x_adv", x_adv), output("the workspace", workspace),
                input("x", x, 0), input("grad", grad, 0), sharedness, input("scale", scale, 1),
                input("step_size", step_size_tensor, step_size), input("eps", eps_tensor, eps),
                input("bounds[0]", low_tensor, low), input("bounds[1]", high_tensor, high)),
        delta);
  }

  static void capped_cross_entropy_out(Tensor loss, MaybeTensor grad, MaybeTensor upstream,
                                       Tensor logits, Tensor target, MaybeTensor weight,
                                       MaybeTensor cap_tensor, double cap, int64_t ignore_index,
                                       double label_smoothing) {
    Device::run(plan_cross_entropy(output("the loss", loss), output("grad", grad),
                                   input("logits", logits), input("target", target),
                                   input("cap", cap_tensor, cap), input("weight", weight, 1),
                                   input("upstream", upstream, 1), ignore_index, label_smoothing),
                loss);
  }

  static void scale_relu_out(Tensor out, Tensor x, Tensor scale, Tensor shift) {
    Device::run(plan_scale_relu(output("out", out), input("x", x), input("scale", scale),
                                input("shift", shift)),
                out);
  }

  static void relu_backward_out(Tensor out, Tensor relu_output, Tensor grad, MaybeTensor other,
                                MaybeTensor scale) {
    Device::run(
        plan_relu_backward(output("out", out), input("output", relu_output), input("grad", grad),
                           input("other", other, 0), input("scale", scale, 1)),
        out);
  }

  using Pair = std::vector<int64_t>;

  static void relu_max_pool_out(Tensor out, Tensor winners, Tensor x, Pair size, Pair stride,
                                Pair padding) {
    Device::run(plan_relu_max_pool(output("out", out), output("winners", winners), input("x", x),
                                   {size, stride, padding}),
                out);
  }

  static void relu_max_pool_backward_out(Tensor out, Tensor winners, Tensor grad, Pair size,
                                         Pair stride, Pair padding) {
    Device::run(plan_relu_max_pool_backward(output("out", out), input("winners", winners),
                                            input("grad", grad), {size, stride, padding}),
                out);
  }

  using Tensors = std::vector<Tensor>;

  static void fold_out(Tensors outs, Tensors biases, Tensors weights, std::vector<int64_t> counts,
                       std::vector<int64_t> ops, Tensors operands, std::vector<double> numbers) {
    const auto views = [](const char* name, const Tensors& tensors, bool written) {
      std::vector<View> all;
      for (const Tensor& t : tensors) all.push_back(written ? output(name, t) : input(name, t));
      return all;
    };
    const FoldPlan plan = plan_fold(views("out", outs, true), views("a bias", biases, true),
                                    views("a weight", weights, false), counts, ops,
                                    views("an operand", operands, false), numbers);
    if (!outs.empty()) Device::run(plan, outs[0]);
  }

  template <class Library>
  static void implement(Library& m) {
    m.impl("heap_sum_out", TORCH_BOX(&heap_sum_out));
    m.impl("heap_apply_out", TORCH_BOX(&heap_apply_out));
    m.impl("sign_step_", TORCH_BOX(&sign_step_));
    m.impl("linf_clip_", TORCH_BOX(&linf_clip_));
    m.impl("heap_step_", TORCH_BOX(&heap_step_));
    m.impl("l2_move_", TORCH_BOX(&l2_move_));
    m.impl("capped_cross_entropy_out", TORCH_BOX(&capped_cross_entropy_out));
    m.impl("scale_relu_out", TORCH_BOX(&scale_relu_out));
    m.impl("relu_backward_out", TORCH_BOX(&relu_backward_out));
    m.impl("relu_max_pool_out", TORCH_BOX(&relu_max_pool_out));
    m.impl("relu_max_pool_backward_out", TORCH_BOX(&relu_max_pool_backward_out));
    m.impl("fold_out", TORCH_BOX(&fold_out));
  }
};

}  // namespace sat::bindings
