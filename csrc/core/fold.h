// Folds the per-channel affine steps that follow a layer, such as BatchNorm, into the layer's
// weight and bias, and casts both. One call does that for all the layers of a model.
#pragma once

#include <vector>

#include "core/view.h"

namespace sat {

// In the order of `_OPS` in sat_ext/ops/fold.py.
enum class FoldOp : int8_t { add, sub, mul, div, div_sqrt };

// One step of an affine map. Its operand for a channel is `values[channel * stride] + number`.
struct FoldStep {
  const float* values;  // null if the operand is the number alone
  float number;
  int16_t stride;
  FoldOp op;
};

// The map x -> x * slope + offset.
struct Affine {
  float slope = 1, offset = 0;
};

SAT_HD Affine compose(const FoldStep* steps, int count, int64_t channel) {
  Affine map;
  for (const FoldStep* step = steps; step < steps + count; ++step) {
    float operand = (step->values ? step->values[channel * step->stride] : 0.f) + step->number;
    if (step->op == FoldOp::div_sqrt) operand = sqrtf(operand);
    switch (step->op) {
      case FoldOp::add: map.offset += operand; break;
      case FoldOp::sub: map.offset -= operand; break;
      case FoldOp::mul: map = {map.slope * operand, map.offset * operand}; break;
      default: map = {map.slope / operand, map.offset / operand};
    }
  }
  return map;
}

constexpr int kMaxFoldRank = 5;
constexpr int kMaxFoldSteps = 64;  // of one layer, with those of its shortcut

// One layer. Its result is dense, as [channels, lines, columns]. The weight may have any strides,
// so a line's place in it may take several axes to tell.
struct Fold {
  const float* weight;
  void *out, *bias;  // the bias is null if none is wanted
  int64_t channel_stride;
  int channels, lines, columns, column_stride;
  int line_sizes[kMaxFoldRank - 3];  // innermost first; the outermost axis needs no size
  int line_strides[kMaxFoldRank - 2];
  uint8_t line_axes;
  uint8_t steps, shortcut_steps;  // how many there are of each; the shortcut's come second
  DType dtype;

  // The factor on a channel's weights, and its bias.
  SAT_HD Affine affine(const FoldStep* first, int64_t channel) const {
    const Affine own = compose(first, steps, channel);
    return {own.slope, own.offset + compose(first + steps, shortcut_steps, channel).offset};
  }

  SAT_HD const float* source(int64_t channel, int line) const {
    int at = 0, axis = 0;
    for (; axis + 1 < line_axes; line /= line_sizes[axis++]) {
      at += line % line_sizes[axis] * line_strides[axis];
    }
    return weight + channel * channel_stride + (at + line * line_strides[axis]);
  }

  SAT_HD int64_t target(int64_t channel, int line) const {
    return (channel * lines + line) * columns;
  }

  // Calls f(out, bias) with both cast to the type that they point to.
  template <class F>
  SAT_HD void with_results(F f) const {
    if (dtype == DType::f32) return f(static_cast<float*>(out), static_cast<float*>(bias));
    if (dtype == DType::f16) return f(static_cast<Half*>(out), static_cast<Half*>(bias));
    f(static_cast<BFloat16*>(out), static_cast<BFloat16*>(bias));
  }
};

// Checked arguments, ready for any device. Every layer has a channel, though it may have no lines.
struct FoldPlan {
  struct Layer {
    Fold fold;
    std::vector<FoldStep> steps;
  };
  std::vector<Layer> layers;
};

// For each layer there is a result, a bias, a weight and two counts of steps: its own and its
// shortcut's. For each step there is an op, a tensor and a number. An empty bias or operand stands
// for none.
FoldPlan plan_fold(std::span<const View> outs, std::span<const View> biases,
                   std::span<const View> weights, Shape counts, Shape ops,
                   std::span<const View> operands, std::span<const double> numbers);

namespace cpu {
void run(const FoldPlan& plan);
}
namespace cuda {
void run(const FoldPlan& plan, void* stream);
}

}  // namespace sat
