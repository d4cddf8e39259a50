// Threads share out the channels of all layers, so that each gets about as many weights.
#include "core/fold.h"

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace sat::cpu {
namespace {

// What one channel costs, in elements: its weights, and its bias.
int64_t cost(const Fold& fold) { return int64_t{fold.lines} * fold.columns + 1; }

// The fold is a copy, so that the compiler knows that no store changes it.
template <class T>
void run_channels(const Fold fold, const FoldStep* steps, T* out, T* bias, int64_t begin,
                  int64_t end) {
  for (int64_t channel = begin; channel < end; ++channel) {
    const Affine map = fold.affine(steps, channel);
    if (bias) assign(bias[channel], map.offset);
    for (int line = 0; line < fold.lines; ++line) {
      const float* const from = fold.source(channel, line);
      T* const to = out + fold.target(channel, line);
      const auto scale = [&](int64_t stride) {
#pragma omp simd
        for (int i = 0; i < fold.columns; ++i) assign(to[i], from[i * stride] * map.slope);
      };
      // With the stride known, the loads are whole vectors.
      fold.column_stride == 1 ? scale(1) : scale(fold.column_stride);
    }
  }
}

}  // namespace

void run(const FoldPlan& plan) {
  int64_t total = 0;
  for (const auto& [fold, steps] : plan.layers) total += fold.channels * cost(fold);
  if (total == 0) return;
  parallel_for(total, kGrain, [&](int64_t begin, int64_t end) {
    // A channel goes to the thread whose share holds its last element.
    int64_t start = 0;
    for (const FoldPlan::Layer& layer : plan.layers) {
      const Fold& fold = layer.fold;
      const auto channel = [&](int64_t at) {
        return clamp<int64_t>((at - start) / cost(fold), 0, fold.channels);
      };
      const int64_t first = channel(begin), last = channel(end);
      fold.with_results([&](auto* out, auto* bias) {
        vectorised([&] { run_channels(fold, layer.steps.data(), out, bias, first, last); });
      });
      start += fold.channels * cost(fold);
    }
  });
}

}  // namespace sat::cpu
