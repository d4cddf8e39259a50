#include "core/cross_entropy.h"

#include <algorithm>

namespace sat {

// Leaves room for a class index plus a stride in an int.
constexpr int64_t kMaxClasses = int64_t{1} << 30;

LossPlan plan_cross_entropy(const View& loss, const View& grad, const View& logits,
                            const View& target, const View& cap, const View& weight,
                            const View& upstream, int64_t ignore_index, double smoothing) {
  require_floats({&logits, &loss, &grad, &cap, &weight, &upstream});
  require(!is_float(target.dtype) && target.dtype != DType::other,
          "target must hold class indices as int64, int32, int16 or uint8");
  require(logits.rank() >= 2 && logits.sizes[1] >= 1 && logits.sizes[1] <= kMaxClasses,
          "logits must have shape [N, C, ...] with 1 to 2^30 classes, not ", logits.sizes);
  require(target.rank() == logits.rank() - 1 && target.sizes[0] == logits.sizes[0] &&
              std::ranges::equal(target.sizes.subspan(1), logits.sizes.subspan(2)),
          "target has shape ", target.sizes, " but must have the shape of logits, ", logits.sizes,
          ", without the classes");
  const DType wide = logits.dtype == DType::f64 ? DType::f64 : DType::f32;
  require_same_shape(loss, target);
  require(loss.dtype == wide, "loss must be float64 for float64 logits, and otherwise float32");
  require_broadcasts(cap, target);
  require_broadcasts(upstream, target);
  require(cap.number >= 0, "cap must be at least 0, not ", cap.number);
  require(smoothing >= 0 && smoothing <= 1, "label_smoothing must be in [0, 1], not ", smoothing);
  if (grad.is_tensor) {
    require_same_shape(grad, logits);
    require(grad.dtype == logits.dtype, "grad must have the dtype of logits");
  }
  if (weight.is_tensor) {
    require(weight.rank() == 1 && weight.sizes[0] == logits.sizes[1], "weight has shape ",
            weight.sizes, " but must hold one value for each of ", logits.sizes[1], " classes");
    require(weight.dtype == wide && (weight.sizes[0] == 1 || weight.strides[0] == 1),
            "weight must be contiguous and have the dtype of the loss");
  }
  require_writable({&loss, &grad}, {&logits, &target, &cap, &weight, &upstream});

  LossPlan plan{};
  if (logits.empty()) return plan;
  const Walk walk(logits, logits.rank() - 2);
  plan.classes = static_cast<int>(logits.sizes[1]);
  plan.ignore_index = ignore_index;
  plan.hard = 1 - smoothing;
  plan.soft = smoothing / plan.classes;
  plan.rows = logits.sizes[0];
  plan.positions = walk.positions();
  plan.logits = walk.operand(logits);
  plan.grad = walk.operand(grad);
  plan.logits_class_stride = logits.strides[1];
  plan.grad_class_stride = grad.is_tensor ? grad.strides[1] : 0;
  plan.loss = walk.operand(loss);
  plan.target = walk.operand(target);
  plan.cap = walk.operand(cap);
  plan.upstream = walk.operand(upstream);
  plan.weight = weight.data;
  join_rows(plan.rows, plan.positions,
            {&plan.logits, &plan.grad, &plan.loss, &plan.target, &plan.cap, &plan.upstream});
  return plan;
}

}  // namespace sat
