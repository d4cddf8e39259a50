// The passes of a frozen model that convolution libraries leave behind. All work on dense
// channels-last batches, a pack of one pixel's channels at a time, with one body for every device.
#pragma once

#include <array>

#include "core/pack.h"
#include "core/view.h"

#ifdef __CUDA_ARCH__
#define SAT_LANES SAT_UNROLL
#else
#define SAT_LANES _Pragma("omp simd")
#endif

namespace sat {

// A pooling window along one axis.
struct Window {
  int size = 1, stride = 1, padding = 0;
  int inputs = 0, outputs = 0;

  SAT_HD int start(int output) const { return output * stride - padding; }
  // The outputs whose windows hold an input.
  SAT_HD int first_output(int input) const {
    return greater(input + padding - size + stride, 0) / stride;
  }
  SAT_HD int end_output(int input) const { return lesser((input + padding) / stride + 1, outputs); }
};

enum class LayerOp { scale_relu, relu_backward, max_pool, max_pool_backward };

// Checked arguments, ready for any device. A plan without images has nothing to do.
struct LayerPlan {
  LayerOp op;
  DType dtype = DType::f32;
  int64_t images = 0;
  int height = 0, width = 0, channels = 0;  // of `out`
  void *out = nullptr, *x = nullptr, *grad = nullptr, *other = nullptr, *winners = nullptr;
  void *scale = nullptr, *shift = nullptr;  // a float for each channel
  Window down, across;

  // Whether every tensor can be read in packs of this many channels.
  bool packs(int lanes) const;
};

struct Place {
  int64_t image;
  int row, column, channel;
};

// Computes the pack of `out` that starts at a place. Every loop over lanes reads or writes a T,
// winners included: a CPU's compiler then gives all of them one vector width, where a mixture
// would stall on every value that one loop hands to the next.
template <LayerOp kOp, class T, int kLanes>
struct LayerBody : LayerPlan {
  static constexpr int kWidth = kLanes;
  using Items = Pack<T, kLanes>;
  using Floats = Pack<float, kLanes>;

  SAT_HD void operator()(Place place) const {
    const int64_t at = offset(place, height, width);
    if constexpr (kOp == LayerOp::scale_relu) scale_relu(place, at);
    if constexpr (kOp == LayerOp::relu_backward) relu_backward(place, at);
    if constexpr (kOp == LayerOp::max_pool) max_pool(place, at);
    if constexpr (kOp == LayerOp::max_pool_backward) max_pool_backward(place, at);
  }

 private:
  SAT_HD void scale_relu(Place place, int64_t at) const {
    const Items values = load<T>(x, at);
    const Floats factor = load<float>(scale, place.channel),
                 term = load<float>(shift, place.channel);
    store(out, at,
          [&](int i) { return greater(lane(values, i) * factor.lane[i] + term.lane[i], 0.f); });
  }

  SAT_HD void relu_backward(Place place, int64_t at) const {
    const Items output = load<T>(x, at), first = load<T>(grad, at);
    const Items second = other ? load<T>(other, at) : Items{};
    const auto masked = [&](int i, float factor) {
      const float total = (lane(first, i) + lane(second, i)) * factor;
      return lane(output, i) <= 0 ? 0.f : total;
    };
    if (!scale) return store(out, at, [&](int i) { return masked(i, 1); });
    const Floats factor = load<float>(scale, place.channel);
    store(out, at, [&](int i) { return masked(i, factor.lane[i]); });
  }

  SAT_HD void max_pool(Place place, int64_t at) const {
    Floats best{}, winner{};
    const int top = down.start(place.row), left = across.start(place.column);
    for (int row = greater(top, 0); row < lesser(top + down.size, down.inputs); ++row) {
      for (int col = greater(left, 0); col < lesser(left + across.size, across.inputs); ++col) {
        const Place input{place.image, row, col, place.channel};
        const Items values = load<T>(x, offset(input, down.inputs, across.inputs));
        const float tap = number(row - top, col - left);
        SAT_LANES
        for (int i = 0; i < kLanes; ++i) {
          // As in PyTorch, the first of equal values wins, and a NaN beats everything.
          const float value = lane(values, i);
          const bool wins = (value > best.lane[i]) | (value != value);
          best.lane[i] = wins ? value : best.lane[i];
          winner.lane[i] = wins ? tap : winner.lane[i];
        }
      }
    }
    store(out, at, [&](int i) { return best.lane[i]; });
    store(winners, at, [&](int i) { return winner.lane[i]; });
  }

  // Each input gathers from the windows that it won, so nothing is zeroed or added atomically.
  SAT_HD void max_pool_backward(Place place, int64_t at) const {
    const int top = down.first_output(place.row), bottom = down.end_output(place.row);
    const int left = across.first_output(place.column), right = across.end_output(place.column);
    Floats sum{};
    for (int row = top; row < bottom; ++row) {
      for (int col = left; col < right; ++col) {
        const Place output{place.image, row, col, place.channel};
        const int64_t from = offset(output, down.outputs, across.outputs);
        const Items values = load<T>(grad, from), winner = load<T>(winners, from);
        const float tap = number(place.row - down.start(row), place.column - across.start(col));
        SAT_LANES
        for (int i = 0; i < kLanes; ++i) {
          const float value = lane(values, i);
          sum.lane[i] += lane(winner, i) == tap ? value : 0.f;
        }
      }
    }
    store(out, at, [&](int i) { return sum.lane[i]; });
  }

  // A window's places count from 1. A winner of 0 says that no input was positive.
  SAT_HD float number(int row, int column) const {
    return static_cast<float>(row * across.size + column + 1);
  }

  SAT_HD int64_t offset(Place place, int rows, int columns) const {
    return ((place.image * rows + place.row) * columns + place.column) * channels + place.channel;
  }

  SAT_HD static float lane(const Items& items, int i) { return convert<float>(items.lane[i]); }

  template <class U>
  SAT_HD static Pack<U, kLanes> load(void* data, int64_t at) {
    return *reinterpret_cast<Pack<U, kLanes>*>(static_cast<U*>(data) + at);
  }

  template <class F>
  SAT_HD static void store(void* data, int64_t at, F value) {
    Items items;
    SAT_LANES
    for (int i = 0; i < kLanes; ++i) assign(items.lane[i], value(i));
    store_whole(reinterpret_cast<Items*>(static_cast<T*>(data) + at), items);
  }
};

template <class T, int kBytes, int... kNarrower, class F>
void with_typed_body(const LayerPlan& plan, F f) {
  constexpr int kLanes = kBytes / sizeof(T);
  if constexpr (kLanes > 1) {
    if (!plan.packs(kLanes)) return with_typed_body<T, kNarrower...>(plan, f);
  }
  switch (plan.op) {
    using enum LayerOp;
    case scale_relu: return f(LayerBody<scale_relu, T, kLanes>{plan});
    case relu_backward: return f(LayerBody<relu_backward, T, kLanes>{plan});
    case max_pool: return f(LayerBody<max_pool, T, kLanes>{plan});
    case max_pool_backward: return f(LayerBody<max_pool_backward, T, kLanes>{plan});
  }
}

// Calls f with the plan's body, in the first of these sizes of pack that fits, or else in scalars.
template <int... kBytes, class F>
void with_body(const LayerPlan& plan, F f) {
  if (plan.dtype == DType::f32) return with_typed_body<float, kBytes..., 4>(plan, f);
  if (plan.dtype == DType::bf16) return with_typed_body<BFloat16, kBytes..., 2>(plan, f);
  // Only GPUs attack in float16, so a CPU's wider packs would not repay their compile time.
  with_typed_body<Half, 16, 2>(plan, f);
}

// Size, stride and padding, each as (down, across).
using Pooling = std::array<Shape, 3>;

LayerPlan plan_scale_relu(const View& out, const View& x, const View& scale, const View& shift);
LayerPlan plan_relu_backward(const View& out, const View& output, const View& grad,
                             const View& other, const View& scale);
LayerPlan plan_relu_max_pool(const View& out, const View& winners, const View& x, Pooling pooling);
LayerPlan plan_relu_max_pool_backward(const View& out, const View& winners, const View& grad,
                                      Pooling pooling);

namespace cpu {
void run(const LayerPlan& plan);
}
namespace cuda {
void run(const LayerPlan& plan, void* stream);
}

}  // namespace sat
