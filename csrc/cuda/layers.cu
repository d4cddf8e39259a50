// A block takes a stretch of one row of the result, and a thread one pack of it.
#include "core/layers.h"
#include "cuda/access.h"
#include "cuda/launch.h"

namespace sat::cuda {
namespace {

constexpr int kWarp = 32;

template <class Body>
struct LayerKernel {
  static constexpr int kPhases = 1;
  struct State {};

  Body body;
  int64_t stretches;  // of a row
  Divisor channels;

  SAT_HD void phase(int, const Thread& t, State&) const {
    const int64_t line = t.block / stretches, image = line / body.height;
    const auto at = static_cast<int>(((t.block - line * stretches) * t.width + t.x) * Body::kWidth);
    const auto column = static_cast<int>(channels.quotient(at));
    if (column >= body.width) return;
    body(
        {image, static_cast<int>(line - image * body.height), column, at - column * body.channels});
  }
};

}  // namespace

void run(const LayerPlan& plan, void* stream) {
  if (plan.images == 0) return;
  with_body<16>(plan, [&]<class Body>(const Body& body) {
    // Equal stretches of whole warps, so that a row's last block is not mostly idle.
    const int64_t packs = plan.width * plan.channels / Body::kWidth;
    const int64_t stretches = ceil_div(packs, kMaxThreads);
    const auto threads = static_cast<int>(ceil_div(packs, stretches * kWarp) * kWarp);
    launch(LayerKernel<Body>{body, stretches, Divisor(plan.channels)},
           {plan.images * plan.height * stretches, threads, 1, 0}, stream);
  });
}

}  // namespace sat::cuda
