// The l2 ops. A heap's perturbation is delta = scale * z, and its gradient in z is u = scale *
// grad. A step makes two passes. The first sums the heap and measures |u|^2, <z, u> and |z|^2. From
// those follows where z lands, so the second can step, project and apply at once.
#pragma once

#include "core/heap.h"
#include "core/pack.h"

namespace sat {

// Dot products over some of a heap's positions, in `kLanes` independent parts.
//
// A double holds the square of any float. The squares of doubles can leave its range, so those are
// added up at three magnifications, of which the largest that does not overflow is used.
template <class A, int kLanes = 1>
struct Moments {
  static constexpr int kZooms = std::is_same_v<A, double> ? 3 : 1;
  SAT_HD static constexpr A zoom(int k) {
    if constexpr (kZooms > 1) return k == 0 ? 0x1p700 : k == 1 ? 1 : 0x1p-700;
    return 1;
  }

  double zz[kLanes], zu[kZooms][kLanes], uu[kZooms][kLanes];

  template <bool kHasGrad = true>
  SAT_HD void add(A delta, A grad, A scale, int lane = 0) {
    const double z = scale != 0 ? delta / scale : A(0);
    const A g = scale != 0 ? finite_or_zero(grad) : A(0);
    zz[lane] += z * z;
    for (int k = 0; k < kZooms && kHasGrad; ++k) {
      const double u = double{g * zoom(k)} * scale;
      zu[k][lane] += z * u;
      uu[k][lane] += u * u;
    }
  }

  template <int kOtherLanes>
  SAT_HD void add(const Moments<A, kOtherLanes>& other, int lane = 0, int other_lane = 0) {
    zz[lane] += other.zz[other_lane];
    for (int k = 0; k < kZooms; ++k) {
      zu[k][lane] += other.zu[k][other_lane];
      uu[k][lane] += other.uu[k][other_lane];
    }
  }
};

// A heap's step and projection, as the same factors for all its elements. The gradient has two,
// since 1 / |u| alone may be out of A's range.
template <class A>
struct Move {
  A keep, zoom, along;

  SAT_HD static Move from(const Moments<A>& m, double step_size, double eps) {
    A zoom = 0;
    double zu = 0, uu = 0;
    for (int k = Moments<A>::kZooms - 1; k >= 0; --k) {
      if (m.uu[k][0] != INFINITY) zoom = m.zoom(k), zu = m.zu[k][0], uu = m.uu[k][0];
    }
    const double length = std::sqrt(uu), rate = uu == 0 ? 0 : step_size / length;
    const double norm = std::sqrt(greater(m.zz[0] + rate * (2 * zu + rate * uu), 0.0));
    const double keep = norm < eps ? 1 : eps == 0 ? 0 : eps / norm;
    if constexpr (std::is_same_v<A, double>) return {keep, zoom, keep * rate};
    // The zoom takes half of the length's exponent, and as a power of two it rounds nothing.
    const int64_t half = clamp<int64_t>(((bits_as<int64_t>(length) >> 52) - 1023) / 2, -120, 120);
    const auto power = [](int64_t exponent) { return bits_as<double>((1023 + exponent) << 52); };
    return {A(keep), A(uu == 0 ? 1 : power(-half)), A(keep * rate * power(half))};
  }

  SAT_HD A operator()(A delta, A grad, A scale) const {
    const A moved = keep * delta + finite_or_zero(grad) * zoom * scale * along * scale;
    return scale != 0 ? moved : A(0);
  }
};

// A number, or a tensor with one value for each heap.
SAT_HD double of_heap(const Operand& operand, int64_t heap) {
  if (!operand.data) return operand.number;
  return with_floats(operand.dtype, operand.data, [&](auto* items) {
    return convert<double>(items[heap * operand.row_stride]);
  });
}

// `op` is HeapOp::clip without gradients, HeapOp::sign_step without images, or HeapOp::step.
struct L2Plan : HeapPlan {
  Operand scale;
  Operand sum;  // a row for each heap: `grad` itself at sharedness 1, and otherwise workspace
  // A heap's positions are cut into at most `max_parts` parts, whose Moments go here.
  void* moments = nullptr;
  int64_t max_parts = 0;
};

// In bytes. sat_ext/ops/l2.py allocates as much.
int64_t l2_workspace_size(int64_t heaps, int64_t sum_bytes);

// `x_adv` and `x` may be absent, and then `grad` too.
L2Plan plan_l2(const View& delta, const View& x_adv, const View& workspace, const View& x,
               const View& grad, int64_t sharedness, const View& scale, const View& step_size,
               const View& eps, const View& low, const View& high);

namespace cpu {
void run(const L2Plan& plan);
}
namespace cuda {
void run(const L2Plan& plan, void* stream);
}

}  // namespace sat
