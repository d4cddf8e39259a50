// A block owns a tile of one heap's positions. Its threads are columns (x), which split the tile,
// by slices (y), which split the heap's rows. The slices' sums meet in shared memory in a fixed
// order, so there are no atomics and a whole step is one launch.
#include "core/heap.h"
#include "cuda/access.h"
#include "cuda/launch.h"

namespace sat::cuda {
namespace {

// An fp32 perturbation beside dense images of type X, and dense gradients and outputs of type M.
template <class X, class M, int kPackWidth>
struct Typed {
  using A = float;
  using Images = Dense<X, kPackWidth>;
  using ModelSide = Dense<M, kPackWidth>;
  using Delta = Dense<float, kPackWidth>;
  using Parameter = Axis<kPackWidth>;
  // Rows that are not aligned are read in packs of one.
  static constexpr int kWidth = kPackWidth, kPacks = 4 / kWidth, kRows = kWidth == 4 ? 4 : 2;

  static bool fits(const HeapPlan& p) {
    return Images::fits(p.x) && ModelSide::fits(p.grad) && ModelSide::fits(p.x_adv) &&
           Delta::fits(p.delta) && Parameter::fits(p.step_size) && Parameter::fits(p.eps) &&
           Parameter::fits(p.low) && Parameter::fits(p.high);
  }
};

template <class Arithmetic>
struct General {
  using A = Arithmetic;
  using Images = Strided<A>;
  using ModelSide = Strided<A>;
  using Delta = Strided<A>;
  using Parameter = Strided<A>;
  static constexpr int kWidth = 1, kPacks = 1, kRows = 1;
};

// kShared is false when every heap is one row. A thread then has no loop, and more positions.
template <HeapOp kOp, class Access, bool kShared>
struct HeapKernel {
  using A = typename Access::A;
  using Images = typename Access::Images;
  using ModelSide = typename Access::ModelSide;
  using Delta = typename Access::Delta;
  static constexpr int kPhases = 3, kWidth = Access::kWidth;
  static constexpr int kPacks = Access::kPacks * (kShared || kWidth == 1 ? 1 : 2);
  static constexpr int kRows = kShared ? Access::kRows : 1;
  using Values = Pack<A, kWidth>;

  // Several of a thread's rows, all requested before the first is used.
  template <class Rows>
  using Batch = typename Rows::Raw[kRows][kPacks];

  struct State {
    int64_t heap, position;  // of the thread's first pack
    int64_t row, rows;       // the thread's first row, and how many from there are in the heap
    int packs;               // how many of its packs lie inside a row
    Values sum[kPacks], delta[kPacks];
    typename Images::Cursor next_x;
    Batch<Images> x;
  };

  HeapShape shape;
  int64_t tiles;
  ModelSide grad, x_adv;
  Images x;
  Delta delta;
  typename Access::Parameter step_size, eps, low, high;

  SAT_HD void phase(int index, const Thread& t, State& s) const {
    if (index == 0) locate(t, s);
    if (s.packs == 0) return;
    const bool leads = !kShared || t.y == 0;
    if (index == 0) {
      // Requested now, so that with short heaps all of a step's loads wait together.
      if (kOp == HeapOp::apply || (updates(kOp) && leads)) {
        const auto from = delta.cursor(s.heap, s.position);
        each_pack(t, s, [&](int k, int at) { s.delta[k] = Delta::unpack(from.load(at)); });
      }
      if (applies(kOp)) load(t, s, s.rows, s.next_x = x.cursor(s.row, s.position, t.height), s.x);
      if (sums(kOp)) sum_slice(t, s);
      if (sums(kOp) && !leads) each_pack(t, s, [&](int k, int) { slot(t, t.y, k) = s.sum[k]; });
    }
    if (index == 1 && kOp != HeapOp::apply && leads) {
      if (kShared) add_other_slices(t, s);
      write_delta(t, s);
    }
    if (index == 2 && applies(kOp)) {
      if (updates(kOp) && !leads) each_pack(t, s, [&](int k, int) { s.delta[k] = slot(t, 0, k); });
      apply(t, s);
    }
  }

  SAT_HD void locate(const Thread& t, State& s) const {
    s.heap = !kShared && shape.heaps == 1 ? 0 : t.block / tiles;
    s.position = (t.block - s.heap * tiles) * (kPacks * kWidth * t.width) + t.x * kWidth;
    s.row = kShared ? shape.begin(s.heap) + t.y : s.heap;
    s.rows = kShared ? shape.end(s.heap) - s.row : 1;
    s.packs = 0;
    SAT_UNROLL
    for (int k = 0; k < kPacks; ++k) s.packs += offset(t, k) < shape.positions - s.position;
  }

  // Neighbouring threads take neighbouring packs, so that each access of a warp is one span.
  SAT_HD static int offset(const Thread& t, int k) { return k * t.width * kWidth; }

  template <class F>
  SAT_HD static void each_pack(const Thread& t, const State& s, F f) {
    SAT_UNROLL
    for (int k = 0; k < kPacks; ++k) {
      if (k == 0 || k < s.packs) f(k, offset(t, k));
    }
  }

  // f(left) for each batch, with the number of the heap's rows that are left at its start.
  template <class F>
  SAT_HD static void each_batch(const Thread& t, const State& s, F f) {
    if constexpr (kShared) {
      SAT_NO_UNROLL
      for (int64_t left = s.rows; left > 0; left -= kRows * t.height) f(left);
    } else {
      f(1);
    }
  }

  template <class F>
  SAT_HD static void each_row(const Thread& t, int64_t left, F f) {
    const int rows = static_cast<int>(lesser<int64_t>(left, kRows * kMaxThreads));
    SAT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r * t.height < rows) f(r);
    }
  }

  template <class Cursor, class Raws>
  SAT_HD static void load(const Thread& t, const State& s, int64_t left, Cursor& from, Raws& to) {
    each_row(t, left, [&](int r) {
      each_pack(t, s, [&](int k, int at) { to[r][k] = from.load(at); });
      from.advance();
    });
  }

  SAT_HD static Values& slot(const Thread& t, int slice, int k) {
    return static_cast<Values*>(t.shared)[(k * t.height + slice) * t.width + t.x];
  }

  SAT_HD static void add(Values& sum, Values term, bool finite_only) {
    SAT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      sum.lane[i] += finite_only ? finite_or_zero(term.lane[i]) : term.lane[i];
    }
  }

  SAT_HD void sum_slice(const Thread& t, State& s) const {
    const bool finite_only = kOp != HeapOp::sum || shape.skip_nonfinite;
    auto from = grad.cursor(s.row, s.position, t.height);
    SAT_UNROLL
    for (int k = 0; k < kPacks; ++k) s.sum[k] = {};
    each_batch(t, s, [&](int64_t left) {
      Batch<ModelSide> batch;
      load(t, s, left, from, batch);
      each_row(t, left, [&](int r) {
        each_pack(t, s,
                  [&](int k, int) { add(s.sum[k], ModelSide::unpack(batch[r][k]), finite_only); });
      });
    });
  }

  SAT_HD void add_other_slices(const Thread& t, State& s) const {
    SAT_UNROLL_4
    for (int slice = 1; slice < t.height; ++slice) {
      each_pack(t, s, [&](int k, int) { add(s.sum[k], slot(t, slice, k), false); });
    }
  }

  SAT_HD Values updated(const State& s, int k, int64_t position) const {
    const Values radius = eps.load(s.heap, position);
    const Values step = sums(kOp) ? step_size.load(s.heap, position) : Values{};
    Values result = s.delta[k];
    SAT_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      A& value = result.lane[i];
      value = sums(kOp) ? stepped(value, s.sum[k].lane[i], step.lane[i], radius.lane[i])
                        : clipped(value, radius.lane[i]);
    }
    return result;
  }

  SAT_HD void write_delta(const Thread& t, State& s) const {
    const auto to = delta.cursor(s.heap, s.position);
    each_pack(t, s, [&](int k, int at) {
      s.delta[k] = to.store(at, updates(kOp) ? updated(s, k, s.position + at) : s.sum[k]);
      if (kShared && applies(kOp) && t.height > 1) slot(t, 0, k) = s.delta[k];
    });
  }

  SAT_HD void apply(const Thread& t, State& s) const {
    Values lows[kPacks], highs[kPacks];
    each_pack(t, s, [&](int k, int at) {
      lows[k] = low.load(s.heap, s.position + at);
      highs[k] = high.load(s.heap, s.position + at);
    });
    auto to = x_adv.cursor(s.row, s.position, t.height);
    each_batch(t, s, [&](int64_t left) {
      if (left < s.rows) load(t, s, left, s.next_x, s.x);
      each_row(t, left, [&](int r) {
        each_pack(t, s, [&](int k, int at) {
          Values v = Images::unpack(s.x[r][k]);
          SAT_UNROLL
          for (int i = 0; i < kWidth; ++i) {
            v.lane[i] = applied(v.lane[i], s.delta[k].lane[i], lows[k].lane[i], highs[k].lane[i]);
          }
          to.store(at, v);
        });
        to.advance();
      });
    });
  }
};

template <HeapOp kOp, class Access, bool kShared>
void start(const HeapPlan& p, void* stream) {
  using Kernel = HeapKernel<kOp, Access, kShared>;
  const int64_t columns = ceil_div(p.positions, Kernel::kWidth * Kernel::kPacks);
  const int height = count_slices(p.heaps * columns, p.sharedness);
  int width = kMaxThreads / height;
  while (width * height > 32 && width / 2 >= columns) width /= 2;
  const int64_t tiles = ceil_div(columns, width);
  const int slots = sums(kOp) && height > 1 ? width * height * Kernel::kPacks : 0;
  launch(Kernel{p, tiles, p.grad, p.x_adv, p.x, p.delta, p.step_size, p.eps, p.low, p.high},
         {p.heaps * tiles, width, height, slots * int{sizeof(typename Kernel::Values)}}, stream);
}

template <HeapOp kOp, class Access>
void start(const HeapPlan& plan, void* stream) {
  if constexpr (kOp != HeapOp::sign_step && kOp != HeapOp::clip) {
    if (plan.sharedness > 1) return start<kOp, Access, true>(plan, stream);
  }
  start<kOp, Access, false>(plan, stream);
}

template <HeapOp kOp, class X, class M>
bool try_typed(const HeapPlan& plan, void* stream) {
  // Ops without images, or without gradients and outputs, need only one of those types.
  if constexpr ((applies(kOp) || std::is_same_v<X, M>) &&
                (kOp != HeapOp::clip || std::is_same_v<M, float>)) {
    if (Typed<X, M, 4>::fits(plan)) return start<kOp, Typed<X, M, 4>>(plan, stream), true;
    if (Typed<X, M, 1>::fits(plan)) return start<kOp, Typed<X, M, 1>>(plan, stream), true;
  }
  return false;
}

template <HeapOp kOp>
void run_op(const HeapPlan& plan, void* stream) {
  if (plan.fp64) return start<kOp, General<double>>(plan, stream);
  const bool started = try_typed<kOp, float, float>(plan, stream) ||
                       try_typed<kOp, BFloat16, BFloat16>(plan, stream) ||
                       try_typed<kOp, float, BFloat16>(plan, stream) ||
                       try_typed<kOp, Half, Half>(plan, stream) ||
                       try_typed<kOp, float, Half>(plan, stream);
  if (!started) start<kOp, General<float>>(plan, stream);
}

}  // namespace

void run(const HeapPlan& plan, void* stream) {
  if (plan.rows == 0) return;
  switch (plan.op) {
    case HeapOp::sum: return run_op<HeapOp::sum>(plan, stream);
    case HeapOp::apply: return run_op<HeapOp::apply>(plan, stream);
    case HeapOp::sign_step: return run_op<HeapOp::sign_step>(plan, stream);
    case HeapOp::clip: return run_op<HeapOp::clip>(plan, stream);
    case HeapOp::step: return run_op<HeapOp::step>(plan, stream);
  }
}

}  // namespace sat::cuda
