// Threads share out tiles. A tile's sum and perturbation stay in the cache while the heap's rows
// stream past, and rows are added in order, so results do not depend on the number of threads.
#include "core/heap.h"

#include <numeric>

#include "cpu/threads.h"
#include "cpu/tile.h"

namespace sat::cpu {
namespace {

constexpr int64_t kMaxTile = 3072;

template <class A>
class HeapWorker {
 public:
  // Written out so that the buffers are not zeroed.
  explicit HeapWorker(const HeapPlan& plan)
      : plan_(plan), step_size_(plan.step_size), eps_(plan.eps), low_(plan.low), high_(plan.high) {}

  // `tile.row` is a heap.
  void operator()(Tile tile) {
    if (plan_.op == HeapOp::sum) return write_sum(tile);
    A* const own = in_place<A>(plan_.delta, tile);
    A* const delta = own ? own : load(plan_.delta, tile, delta_);
    if (updates(plan_.op)) {
      update(tile, delta);
      if (!own) store(plan_.delta, tile, delta);
      // Images get the perturbation as it was stored.
      if (applies(plan_.op) && plan_.delta.dtype != dtype_of<A>) load(plan_.delta, tile, delta);
    }
    if (applies(plan_.op)) apply(tile, delta);
  }

 private:
  static constexpr auto kFinite = [](auto g) { return finite_or_zero(convert<A>(g)); };
  static constexpr auto kAny = [](auto g) { return convert<A>(g); };

  // Adds kRows dense rows at once: fewer passes over the sum, and more loads in flight.
  template <int kRows, class G, class Term>
  void add_rows(A* sum, bool first, const G* grad, int64_t n, Term term) {
    const auto add = [=, stride = plan_.grad.row_stride](A total, int64_t i) {
      for (int k = 0; k < kRows; ++k) total += term(grad[k * stride + i]);
      return total;
    };
    if (first) return simd_for(n, [=](int64_t i) { sum[i] = add(0, i); });
    simd_for(n, [=](int64_t i) { sum[i] = add(sum[i], i); });
  }

  template <class Term>
  void sum_heap(Tile tile, A* sum, Term term) {
    const int64_t begin = plan_.begin(tile.row), end = plan_.end(tile.row);
    for (int64_t row = begin; row < end;) {
      const auto add_four = [&](auto* g) { add_rows<4>(sum, row == begin, g, tile.size, term); };
      const auto add_one = [&](auto* g) { add_rows<1>(sum, row == begin, g, tile.size, term); };
      if (row + 4 <= end && try_in_place<A>(plan_.grad, tile.in_row(row), add_four)) {
        row += 4;
      } else {
        read(plan_.grad, tile.in_row(row), buffer_, add_one);
        row += 1;
      }
    }
  }

  void write_sum(Tile tile) {
    A* const own = in_place<A>(plan_.delta, tile);
    A* const sum = own ? own : sum_;
    plan_.skip_nonfinite ? sum_heap(tile, sum, kFinite) : sum_heap(tile, sum, kAny);
    if (!own) store(plan_.delta, tile, sum);
  }

  void update(Tile tile, A* delta) {
    const A* const eps = eps_(tile);
    if (plan_.op == HeapOp::clip) {
      return simd_for(tile.size, [=](int64_t i) { delta[i] = clipped(delta[i], eps[i]); });
    }
    const auto step = [=, step_size = step_size_(tile)](const auto* grad, auto term) {
      simd_for(tile.size, [=](int64_t i) {
        delta[i] = stepped(delta[i], term(grad[i]), step_size[i], eps[i]);
      });
    };
    if (plan_.sharedness == 1) {
      return read(plan_.grad, tile, buffer_, [&](auto* grad) { step(grad, kFinite); });
    }
    sum_heap(tile, sum_, kFinite);
    step(sum_, kAny);
  }

  void apply(Tile tile, const A* delta) {
    const A *const low = low_(tile), *const high = high_(tile);
    for (int64_t row = plan_.begin(tile.row); row < plan_.end(tile.row); ++row) {
      read(plan_.x, tile.in_row(row), buffer_, [&](auto* x) {
        write(plan_.x_adv, tile.in_row(row), buffer_, [&](auto* x_adv) {
          simd_for(tile.size, [=](int64_t i) {
            assign(x_adv[i], applied(convert<A>(x[i]), delta[i], low[i], high[i]));
          });
        });
      });
    }
  }

  const HeapPlan& plan_;
  Parameter<A, kMaxTile> step_size_, eps_, low_, high_;
  alignas(64) A sum_[kMaxTile], delta_[kMaxTile], buffer_[kMaxTile];
};

int64_t tile_size(const HeapPlan& plan) {
  // Whole vectors, and whole pixels, so that per-channel values repeat from tile to tile.
  int64_t unit = 32;
  for (const Operand* operand : {&plan.step_size, &plan.eps, &plan.low, &plan.high}) {
    const int64_t wider = std::lcm(unit, lesser(operand->sizes[0], kMaxTile + 1));
    if (operand->rank > 1 && wider <= kMaxTile / 2) unit = wider;
  }
  // Equal tiles, and with few heaps a whole number of them for each thread.
  int64_t tiles = ceil_div(plan.positions, kMaxTile / unit * unit);
  const int threads = thread_count();
  if (plan.heaps < 4 * threads && plan.rows * plan.positions > kGrain) {
    tiles = ceil_div(tiles, threads) * threads;
  }
  return ceil_div(ceil_div(plan.positions, tiles), unit) * unit;
}

template <class A>
void run_as(const HeapPlan& plan) {
  const int64_t size = tile_size(plan), tiles = ceil_div(plan.positions, size);
  // Taking the threads' shares across positions keeps them even when the last heap is short.
  const int64_t shares = tiles % thread_count() == 0 || tiles >= 8 * thread_count() ? tiles : 1;
  const int64_t work = plan.rows * plan.positions;
  const auto visit = [&](int64_t heap_begin, int64_t heap_end, int64_t begin, int64_t end) {
    HeapWorker<A> worker(plan);
    for (int64_t heap = heap_begin; heap < heap_end; ++heap) {
      for (int64_t tile = begin; tile < end; ++tile) {
        worker({heap, tile * size, lesser(size, plan.positions - tile * size)});
      }
    }
  };
  if (shares > 1) {
    parallel_for(tiles, ceil_div(kGrain, ceil_div(work, tiles)),
                 [&](int64_t begin, int64_t end) { visit(0, plan.heaps, begin, end); });
  } else {
    parallel_for(plan.heaps, ceil_div(kGrain, ceil_div(work, plan.heaps)),
                 [&](int64_t begin, int64_t end) { visit(begin, end, 0, tiles); });
  }
}

}  // namespace

void run(const HeapPlan& plan) {
  if (plan.rows == 0) return;
  plan.fp64 ? run_as<double>(plan) : run_as<float>(plan);
}

}  // namespace sat::cpu
