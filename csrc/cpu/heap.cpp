// Threads share out tiles. A tile's sum and perturbation stay in the cache while the heap's rows
// stream past, and rows are added in order, so results do not depend on the number of threads.
#include "cpu/heap.h"

#include <memory>
#include <numeric>

#include "cpu/stream.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace sat::cpu {
namespace {

template <class A>
constexpr int64_t kMaxTile = 24 * 1024 / sizeof(A);

// With one row to a heap, short tiles keep the loads of a step's stages in flight together.
constexpr int64_t kSingleRowTile = 1024;

struct Range {
  int64_t begin, end;
};

template <class A>
class HeapWorker {
 public:
  // Only HeapOp::apply may be given `rows` that cut a heap.
  HeapWorker(const HeapPlan& plan, Range rows)
      : plan_(plan),
        rows_(rows),
        step_size_(plan.step_size),
        eps_(plan.eps),
        low_(plan.low),
        high_(plan.high) {}

  // `tile.row` is a heap.
  void operator()(Tile tile) {
    heap_ = {greater(plan_.begin(tile.row), rows_.begin), lesser(plan_.end(tile.row), rows_.end)};
    if (plan_.op == HeapOp::sum) {
      return plan_.skip_nonfinite ? write_sum(tile, kFinite) : write_sum(tile, kAny);
    }
    A* const own = in_place<A>(plan_.delta, tile);
    A* const delta = own ? own : load(plan_.delta, tile, delta_);
    if (plan_.op == HeapOp::clip) {
      with_values(tile, [&](auto eps) { clip(tile, delta, eps); }, eps_);
    } else if (updates(plan_.op)) {
      with_values(tile, [&](auto... sizes) { step(tile, delta, sizes...); }, step_size_, eps_);
    }
    if (updates(plan_.op) && !own) {
      store(plan_.delta, tile, delta);
      // Images get the perturbation as it was stored.
      if (applies(plan_.op) && plan_.delta.dtype != dtype_of<A>) load(plan_.delta, tile, delta);
    }
    if (applies(plan_.op)) {
      with_values(tile, [&](auto... bounds) { apply(tile, delta, bounds...); }, low_, high_);
    }
  }

 private:
  static constexpr auto kFinite = [](auto g) { return finite_or_zero(convert<A>(g)); };
  static constexpr auto kAny = [](auto g) { return convert<A>(g); };

  // A row of a batch is followed by the one `step` further on, or else by the heap's next tile.
  template <class T>
  Source<T> source(const T* items, const Operand& batch, Tile tile, int step = 1) const {
    if (!in_place<T>(batch, tile)) return {items, 0};
    if (tile.row + step < heap_.end) return {items, step * batch.row_stride};
    return {items, tile.size - (tile.row - heap_.begin) / step * step * batch.row_stride};
  }

  static Source<A> source(const A* per_heap, Tile tile) { return {per_heap, tile.size}; }

  // Writes a row of an output that has `rows` of them.
  template <class T, class... U>
  void emit(T* out, bool in_memory, int64_t rows, int64_t n, auto value, Source<U>... sources) {
    const bool uncached = in_memory && rows * plan_.positions * sizeof(T) >= kUncachedBytes;
    if constexpr (!(std::is_same_v<T, Half> || ... || std::is_same_v<U, Half>)) {
      // Memory that is gone through in order needs no help.
      if (!uncached && plan_.sharedness == 1) {
        return simd_for(n, [=](int64_t i) { assign(out[i], value(i, sources.items[i]...)); });
      }
    }
    stream(out, n, uncached, value, sources...);
  }

  // Adds the rows k... from `grad` on at once: fewer passes over the sum, more loads in flight.
  template <int... k, class G>
  void add_rows(A* sum, const G* grad, Tile tile, auto term) {
    const int64_t stride = plan_.grad.row_stride;
    const auto add = [&](auto value) {
      stream(sum, tile.size, kCached, value,
             source(grad + k * stride, plan_.grad, tile.in_row(tile.row + k), sizeof...(k))...);
    };
    if (tile.row == heap_.begin) {
      add([=](int64_t, auto... g) { return (... + term(g)); });
    } else {
      add([=](int64_t i, auto... g) { return (sum[i] + ... + term(g)); });
    }
  }

  void sum_heap(Tile tile, A* sum, auto term) {
    for (Tile at = tile.in_row(heap_.begin); at.row < heap_.end;) {
      const auto add_four = [&](auto* grad) { add_rows<0, 1, 2, 3>(sum, grad, at, term); };
      if (at.row + 4 <= heap_.end && try_in_place<A>(plan_.grad, at, add_four)) {
        at.row += 4;
      } else {
        read(plan_.grad, at, buffer_, [&](auto* grad) { add_rows<0>(sum, grad, at, term); });
        at.row += 1;
      }
    }
  }

  void write_sum(Tile tile, auto term) {
    A* const own = in_place<A>(plan_.delta, tile);
    A* const sum = own ? own : sum_;
    if (plan_.sharedness == 1) {
      read(plan_.grad, tile, buffer_, [&](auto* grad) {
        const auto value = [=](int64_t, auto g) { return term(g); };
        emit(sum, own, plan_.heaps, tile.size, value, source(grad, plan_.grad, tile));
      });
    } else {
      sum_heap(tile, sum, term);
    }
    if (!own) store(plan_.delta, tile, sum);
  }

  void clip(Tile tile, A* delta, auto eps) {
    const auto value = [=](int64_t i, A d) { return clipped(d, eps[i]); };
    stream(delta, tile.size, kCached, value, source(delta, tile));
  }

  void step(Tile tile, A* delta, auto step_size, auto eps) {
    const auto along = [&](auto grad, auto term) {
      const auto value = [=](int64_t i, A d, auto g) {
        return stepped(d, term(g), step_size[i], eps[i]);
      };
      stream(delta, tile.size, kCached, value, source(delta, tile), grad);
    };
    if (plan_.sharedness == 1) {
      return read(plan_.grad, tile, buffer_,
                  [&](auto* grad) { along(source(grad, plan_.grad, tile), kFinite); });
    }
    sum_heap(tile, sum_, kFinite);
    along(Source<A>{sum_, 0}, kAny);
  }

  void apply(Tile tile, const A* delta, auto low, auto high) {
    for (Tile at = tile.in_row(heap_.begin); at.row < heap_.end; ++at.row) {
      read(plan_.x, at, buffer_, [&](auto* x) {
        write(plan_.x_adv, at, buffer_, [&]<class T>(T* x_adv) {
          const auto value = [=](int64_t i, auto pixel) {
            return applied(convert<A>(pixel), delta[i], low[i], high[i]);
          };
          emit(x_adv, in_place<T>(plan_.x_adv, at), plan_.rows, at.size, value,
               source(x, plan_.x, at));
        });
      });
    }
  }

  const HeapPlan& plan_;
  const Range rows_;
  Range heap_;  // the rows of the current tile
  Parameter<A, kMaxTile<A>> step_size_, eps_, low_, high_;
  alignas(64) A sum_[kMaxTile<A>], delta_[kMaxTile<A>], buffer_[kMaxTile<A>];
};

// Cuts a row into equal tiles, a multiple of `shares` in number where it is long enough.
int64_t tile_size(const HeapPlan& plan, int64_t limit, int shares) {
  // Whole chunks, and whole pixels, so that per-channel values repeat from tile to tile.
  int64_t unit = kChunk;
  for (const Operand* operand : {&plan.step_size, &plan.eps, &plan.low, &plan.high}) {
    const int64_t wider = std::lcm(unit, lesser(operand->sizes[0], limit + 1));
    if (operand->rank > 1 && wider <= limit) unit = wider;
  }
  const int64_t tiles = ceil_div(ceil_div(plan.positions, limit / unit * unit), shares) * shares;
  return ceil_div(ceil_div(plan.positions, tiles), unit) * unit;
}

template <class A>
void run_as(const HeapPlan& plan) {
  const int64_t work = plan.rows * plan.positions;
  const int threads = work > kGrain ? thread_count() : 1;
  const int64_t limit =
      plan.op == HeapOp::step && plan.sharedness == 1 ? kSingleRowTile : kMaxTile<A>;
  // Whole rows stream best, so threads share out rows if that is fair, and otherwise positions.
  const int64_t unit = plan.op == HeapOp::apply ? 1 : plan.sharedness;
  const int64_t units = ceil_div(plan.rows, unit);
  const bool by_rows = plan.rows % (unit * threads) == 0 || units >= 8 * threads;
  if (plan.op == HeapOp::step && !by_rows && plan.positions < limit * threads) {
    // Pieces of short rows are slow to write, so only the sum is shared out by position.
    HeapPlan stage = plan;
    for (const HeapOp op : {HeapOp::sign_step, HeapOp::apply}) stage.op = op, run_as<A>(stage);
    return;
  }

  const int64_t size = tile_size(plan, limit, by_rows ? 1 : threads);
  const int64_t tiles = ceil_div(plan.positions, size), count = by_rows ? units : tiles;
  parallel_for(count, ceil_div(kGrain, ceil_div(work, count)), [&](int64_t begin, int64_t end) {
    const Range rows =
        by_rows ? Range{begin * unit, lesser(end * unit, plan.rows)} : Range{0, plan.rows};
    const Range span = by_rows ? Range{0, plan.positions}
                               : Range{begin * size, lesser(end * size, plan.positions)};
    HeapWorker<A> worker(plan, rows);
    for (int64_t heap = rows.begin / plan.sharedness; plan.begin(heap) < rows.end; ++heap) {
      for (int64_t first = span.begin; first < span.end; first += size) {
        worker({heap, first, lesser(size, span.end - first)});
      }
    }
    finish_uncached_stores();
  });
}

}  // namespace

void run(const HeapPlan& plan) {
  if (plan.rows == 0) return;
  plan.fp64 ? run_as<double>(plan) : run_as<float>(plan);
}

std::function<void(Tile)> heap_worker(const HeapPlan& plan) {
  const auto make = [&]<class A>(A) -> std::function<void(Tile)> {
    static_assert(kWorkerTile <= kMaxTile<A>);
    const auto worker = std::make_shared<HeapWorker<A>>(plan, Range{0, plan.rows});
    return [worker](Tile tile) { (*worker)(tile); };
  };
  return plan.fp64 ? make(0.0) : make(0.f);
}

}  // namespace sat::cpu
