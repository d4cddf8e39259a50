// Threads share out the rows of the result.
#include "core/layers.h"

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace sat::cpu {
namespace {

// The body is a copy, so that the compiler knows that no store changes it.
template <class Body>
void run_rows(const Body body, int64_t begin, int64_t end) {
  for (int64_t line = begin; line < end; ++line) {
    const int64_t image = line / body.height;
    const int row = static_cast<int>(line % body.height);
    for (int column = 0; column < body.width; ++column) {
      for (int channel = 0; channel < body.channels; channel += Body::kWidth) {
        body({image, row, column, channel});
      }
    }
  }
}

}  // namespace

void run(const LayerPlan& plan) {
  if (plan.images == 0) return;
  const int64_t grain = ceil_div(kGrain, plan.width * plan.channels);
  with_body<64, 32, 16>(plan, [&](const auto& body) {
    parallel_for(plan.images * plan.height, grain, [&](int64_t begin, int64_t end) {
      vectorised([&] { run_rows(body, begin, end); });
    });
  });
}

}  // namespace sat::cpu
