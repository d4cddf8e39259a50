#include "core/fold.h"

#include <algorithm>

namespace sat {
namespace {

// Leaves room to count past the end of a layer's channels, or of a channel's weights, in 32 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

// How many elements lie between a view's first and last, going along its axes from `first` on.
int64_t reach(const View& view, int first = 0) {
  int64_t last = 0;
  for (int d = first; d < view.rank(); ++d) last += (view.sizes[d] - 1) * view.strides[d];
  return last;
}

// Finds the axes of one channel in the order in which `out` holds them, and joins those that
// follow each other in the weight too.
void lay_out(Fold& fold, const View& out, const View& weight) {
  int64_t sizes[kMaxFoldRank] = {1, 1}, strides[kMaxFoldRank] = {}, dense = 1;
  int axes = 0;
  for (int pass = 1; pass < out.rank(); ++pass) {
    for (int d = 1; d < out.rank(); ++d) {
      if (out.sizes[d] == 1 || out.strides[d] != dense) continue;
      if (axes > 0 && weight.strides[d] == sizes[axes - 1] * strides[axes - 1]) {
        sizes[axes - 1] *= out.sizes[d];
      } else {
        sizes[axes] = out.sizes[d];
        strides[axes++] = weight.strides[d];
      }
      dense *= out.sizes[d];
    }
  }
  int64_t elements = 1;
  for (const int64_t size : out.sizes.subspan(1)) elements *= size;
  require(dense == elements && (out.sizes[0] == 1 || out.strides[0] == dense),
          "out must be dense, with its channels outermost");
  require(greater(dense, reach(weight, 1)) <= kMaxExtent,
          "a weight's channels are too large: ", weight.sizes);
  fold.columns = static_cast<int>(sizes[0]);
  fold.column_stride = static_cast<int>(strides[0]);
  fold.lines = static_cast<int>(dense / sizes[0]);
  fold.line_axes = static_cast<uint8_t>(greater(axes - 1, 0));
  std::copy_n(sizes + 1, std::size(fold.line_sizes), fold.line_sizes);
  std::copy_n(strides + 1, std::size(fold.line_strides), fold.line_strides);
}

Fold make_fold(const View& out, const View& bias, const View& weight) {
  require(weight.dtype == DType::f32, "a weight must be float32");
  require(weight.rank() >= 1 && weight.rank() <= kMaxFoldRank && weight.sizes[0] <= kMaxExtent,
          "a weight must have 1 to 5 dimensions and at most 2^30 channels, not ", weight.sizes);
  require(is_float(out.dtype) && out.dtype != DType::f64,
          "out must be float32, bfloat16 or float16");
  require_same_shape(out, weight);
  require(bias.empty() || (bias.dtype == out.dtype && bias.rank() == 1 &&
                           bias.sizes[0] == out.sizes[0] && reach(bias) == out.sizes[0] - 1),
          "a bias must be dense and of out's dtype, with a value for each of ", out.sizes[0],
          " channels");
  Fold fold{.weight = static_cast<const float*>(weight.data),
            .out = out.data,
            .bias = bias.empty() ? nullptr : bias.data,
            .channel_stride = weight.strides[0],
            .channels = static_cast<int>(weight.sizes[0]),
            .dtype = out.dtype};
  if (!out.empty()) lay_out(fold, out, weight);
  return fold;
}

FoldStep make_step(int64_t op, const View& operand, double number, int64_t channels) {
  require(op >= 0 && op <= static_cast<int>(FoldOp::div_sqrt), "there is no step numbered ", op);
  FoldStep step{nullptr, static_cast<float>(number), 0, static_cast<FoldOp>(op)};
  if (operand.empty()) return step;
  require(operand.dtype == DType::f32 && operand.rank() == 1 &&
              (operand.sizes[0] == 1 || operand.sizes[0] == channels),
          "an operand must be a float32 vector with one value, or one for each of ", channels,
          " channels, not ", operand.sizes);
  const int64_t stride = operand.sizes[0] == 1 ? 0 : operand.strides[0];
  require(stride <= INT16_MAX, "an operand's stride must be below 2^15");
  step.values = static_cast<const float*>(operand.data);
  step.stride = static_cast<int16_t>(stride);
  return step;
}

// What require_writable does for a few views, done by sorting: a model has too many pairs of them.
void require_apart(std::span<const View> outs, std::span<const View> biases,
                   std::span<const View> weights, std::span<const View> operands) {
  struct Bytes {
    uintptr_t begin, end;
    bool written;
  };
  std::vector<Bytes> all;
  const auto add = [&](std::span<const View> views, bool written) {
    for (const View& view : views) {
      if (view.empty()) continue;
      require(view.device == outs[0].device, view.name, " is on another device than the first out");
      const auto begin = reinterpret_cast<uintptr_t>(view.data);
      const int item = view.dtype == DType::f32 ? 4 : 2;
      all.push_back({begin, begin + (reach(view) + 1) * item, written});
    }
  };
  add(outs, true), add(biases, true), add(weights, false), add(operands, false);
  std::sort(all.begin(), all.end(),
            [](const Bytes& a, const Bytes& b) { return a.begin < b.begin; });
  uintptr_t used_until = 0, written_until = 0;
  for (const auto [begin, end, written] : all) {
    require(begin >= (written ? used_until : written_until),
            "a result is written but overlaps another argument");
    used_until = greater(used_until, end);
    if (written) written_until = end;
  }
}

}  // namespace

FoldPlan plan_fold(std::span<const View> outs, std::span<const View> biases,
                   std::span<const View> weights, Shape counts, Shape ops,
                   std::span<const View> operands, std::span<const double> numbers) {
  require(outs.size() == weights.size() && biases.size() == weights.size() &&
              counts.size() == 2 * weights.size(),
          "each weight needs an out, a bias and two counts of steps");
  require(operands.size() == ops.size() && numbers.size() == ops.size(),
          "each step needs an op, an operand and a number");
  FoldPlan plan;
  size_t next = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    FoldPlan::Layer layer{make_fold(outs[i], biases[i], weights[i]), {}};
    const int64_t own = counts[2 * i], lent = counts[2 * i + 1];
    require(own >= 0 && lent >= 0 && own <= kMaxFoldSteps - lent, "a layer takes 0 to 64 steps");
    require(next + own + lent <= ops.size(), "there are fewer steps than were counted");
    layer.fold.steps = static_cast<uint8_t>(own);
    layer.fold.shortcut_steps = static_cast<uint8_t>(lent);
    for (const size_t end = next + own + lent; next < end; ++next) {
      layer.steps.push_back(make_step(ops[next], operands[next], numbers[next], outs[i].sizes[0]));
    }
    if (layer.fold.channels > 0) plan.layers.push_back(std::move(layer));
  }
  require(next == ops.size(), "there are more steps than were counted");
  require_apart(outs, biases, weights, operands);
  return plan;
}

}  // namespace sat
