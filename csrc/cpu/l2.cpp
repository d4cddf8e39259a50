// A thread takes whole heaps through both passes, so that the second finds its inputs in the cache.
// The heaps that are left over are shared out in parts. Parts and tiles depend on the shape alone
// and are added in order, so results do not depend on the number of threads.
#include "core/l2.h"

#include "cpu/heap.h"
#include "cpu/stream.h"
#include "cpu/threads.h"

namespace sat::cpu {
namespace {

constexpr int kLanes = 16, kAhead = 1024;  // in elements

// Short rows are solved several at a time, so that their square roots overlap, and applied at the
// end.
constexpr int64_t kShortRow = 256, kGroup = 16;

struct Cuts {
  int64_t tile, part, parts;  // two sizes in positions, and a count

  explicit Cuts(const L2Plan& plan) {
    // Long tiles stream a heap's rows best, but a short row must still give several threads work.
    tile = plan.sharedness > 1 && plan.positions >= 8 * kWorkerTile ? kWorkerTile : kWorkerTile / 4;
    part = tile * ceil_div(ceil_div(plan.positions, tile), plan.max_parts);
    parts = ceil_div(plan.positions, part);
  }
};

template <class A>
class L2Worker {
 public:
  // With `only_sum_row`, every heap's sum goes to that row, which then stays in the cache.
  L2Worker(const L2Plan& plan, int64_t only_sum_row = -1)
      : plan_(plan),
        cuts_(plan),
        sums_(plan.sum),
        summing_(plan),
        applying_(plan),
        scale_(plan.scale) {
    if (plan.sharedness > 1) {
      if (only_sum_row >= 0) sums_.data = in_place<A>(sums_, {only_sum_row}), sums_.row_stride = 0;
      summing_.op = HeapOp::sum;
      summing_.delta = sums_;
      sum_ = heap_worker(summing_);
    }
    applying_.op = HeapOp::apply;
    if (applies(plan.op) && plan.positions >= kShortRow) apply_ = heap_worker(applying_);
  }

  ~L2Worker() { finish_uncached_stores(); }

  Moments<A> measure(int64_t heap, int64_t part) {
    Moments<A> total{};
    each_tile(heap, part, [&](Tile tile) {
      if (sum_) sum_(tile);
      with_arrays(tile, [&](const A* delta, auto grad, auto scale) {
        total.add(vectorised([=] { return measure_tile(tile.size, delta, grad, scale); }));
      });
    });
    return total;
  }

  void move(int64_t heap, int64_t part, Move<A> moved) {
    each_tile(heap, part, [&](Tile tile) {
      with_arrays(tile, [&](A* delta, auto grad, auto scale) {
        simd_for(tile.size, [=](int64_t i) { delta[i] = moved(delta[i], grad[i], scale[i]); });
        if (delta == delta_) store(plan_.delta, tile, delta);
      });
      if (apply_) apply_(tile);
    });
  }

 private:
  // Known when compiling, which spares the usual cases a division or a second array.
  template <int kValue>
  struct Always {
    A operator[](int64_t) const { return kValue; }
  };

  template <class Grad>
  static Moments<A> measure_tile(int64_t n, const A* delta, Grad grad, auto scale) {
    constexpr bool kHasGrad = std::is_pointer_v<Grad>;
    Moments<A> total{};
    int64_t i = 0;
    if (n >= kLanes) {
      Moments<A, kLanes> lanes{};
      for (; i + kLanes <= n; i += kLanes) {
        prefetch(delta, i + kAhead, kLanes);
        if constexpr (kHasGrad) prefetch(grad, i + kAhead, kLanes);
#pragma omp simd
        for (int k = 0; k < kLanes; ++k) {
          lanes.template add<kHasGrad>(delta[i + k], grad[i + k], scale[i + k], k);
        }
      }
      for (int k = 0; k < kLanes; ++k) total.add(lanes, 0, k);
    }
#pragma GCC unroll 1
    for (; i < n; ++i) total.template add<kHasGrad>(delta[i], grad[i], scale[i]);
    return total;
  }

  void each_tile(int64_t heap, int64_t part, auto f) const {
    const int64_t end = lesser((part + 1) * cuts_.part, plan_.positions);
    for (int64_t first = part * cuts_.part; first < end; first += cuts_.tile) {
      f(Tile{heap, first, lesser(cuts_.tile, end - first)});
    }
  }

  void with_arrays(Tile tile, auto f) {
    const auto array = [&](const Operand& operand, A* buffer) {
      A* const own = in_place<A>(operand, tile);
      return own ? own : load(operand, tile, buffer);
    };
    A* const delta = array(plan_.delta, delta_);
    if (!sums(plan_.op) && !plan_.scale.data) return f(delta, Always<0>{}, Always<1>{});
    const A* const grad = array(sums_, grad_);
    plan_.scale.data ? f(delta, grad, scale_(tile)) : f(delta, grad, Always<1>{});
  }

  const L2Plan& plan_;
  const Cuts cuts_;
  Operand sums_;
  HeapPlan summing_, applying_;
  std::function<void(Tile)> sum_, apply_;
  Parameter<A, kWorkerTile> scale_;
  alignas(64) A delta_[kWorkerTile], grad_[kWorkerTile];
};

template <class A>
void run_as(const L2Plan& plan) {
  const int64_t parts = Cuts(plan).parts, heap_work = plan.sharedness * plan.positions;
  const auto add_up = [&](auto moments_of_part) {
    Moments<A> total{};
    for (int64_t part = 0; part < parts; ++part) total.add(moments_of_part(part));
    return total;
  };
  const auto solve = [&](int64_t heap, const Moments<A>& total) {
    return Move<A>::from(total, of_heap(plan.step_size, heap), of_heap(plan.eps, heap));
  };

  const int64_t left_over = heap_work > kGrain ? plan.heaps % thread_count() : 0;
  const int64_t whole = plan.heaps - left_over;
  const int64_t group = plan.positions < kShortRow ? kGroup : 1;
  parallel_for(whole, ceil_div(kGrain, heap_work), [&](int64_t begin, int64_t end) {
    L2Worker<A> worker(plan, group == 1 ? begin : -1);
    for (int64_t first = begin; first < end; first += group) {
      const int64_t count = lesser(group, end - first);
      Moments<A> totals[kGroup];
      Move<A> moves[kGroup];
      for (int64_t k = 0; k < count; ++k) {
        totals[k] = add_up([&](int64_t part) { return worker.measure(first + k, part); });
      }
      for (int64_t k = 0; k < count; ++k) moves[k] = solve(first + k, totals[k]);
      for (int64_t k = 0; k < count; ++k) {
        for (int64_t part = 0; part < parts; ++part) worker.move(first + k, part, moves[k]);
      }
    }
  });

  auto* const moments = static_cast<Moments<A>*>(plan.moments);
  parallel_for(left_over * parts, 1, [&](int64_t begin, int64_t end) {
    L2Worker<A> worker(plan);
    for (int64_t i = begin; i < end; ++i) moments[i] = worker.measure(whole + i / parts, i % parts);
  });
  parallel_for(left_over * parts, 1, [&](int64_t begin, int64_t end) {
    L2Worker<A> worker(plan);
    Move<A> move{};
    for (int64_t i = begin; i < end; ++i) {
      const int64_t heap = whole + i / parts, first = i - i % parts;
      if (i == begin || i == first)
        move = solve(heap, add_up([&](int64_t k) { return moments[first + k]; }));
      worker.move(heap, i % parts, move);
    }
  });
}

}  // namespace

void run(const L2Plan& plan) {
  if (plan.rows == 0) return;
  plan.fp64 ? run_as<double>(plan) : run_as<float>(plan);
  if (applies(plan.op) && plan.positions < kShortRow) {
    HeapPlan applying = plan;
    applying.op = HeapOp::apply;
    run(joined(applying));
  }
}

}  // namespace sat::cpu
