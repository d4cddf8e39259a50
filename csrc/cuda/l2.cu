// Two launches over one grid: Measure writes each part's Moments, and Advance adds up its heap's
// parts and moves. A part belongs to a team of threads: columns (x), which split its positions, by
// slices (y), which split the heap's rows. Where rows are short, a block holds several teams.
// Every sum has an order that depends on the shape alone, so there are no atomics.
#include "core/l2.h"
#include "cuda/access.h"
#include "cuda/launch.h"

namespace sat::cuda {
namespace {

// Dense rows of fp32, bf16 or fp16. Branching on the type, outside the loops over rows, saves
// compiling a kernel for each mix.
template <int kWidth>
struct AnyDense {
  Dense<float, kWidth> f32;
  Dense<BFloat16, kWidth> bf16;
  Dense<Half, kWidth> f16;
  DType dtype;

  AnyDense(const Operand& rows) : f32(rows), bf16(rows), f16(rows), dtype(rows.dtype) {}

  static bool fits(const Operand& rows) {
    return decltype(f32)::fits(rows) || decltype(bf16)::fits(rows) || decltype(f16)::fits(rows);
  }

  template <class F>
  SAT_HD void typed(F f) const {
    dtype == DType::f32 ? f(f32) : dtype == DType::bf16 ? f(bf16) : f(f16);
  }
};

// An fp32 perturbation beside dense batches. Rows that are not aligned are read in packs of one.
template <int kPackWidth>
struct Fast {
  using A = float;
  using Batch = AnyDense<kPackWidth>;
  using Delta = Dense<float, kPackWidth>;
  using Parameter = Axis<kPackWidth>;
  static constexpr int kWidth = kPackWidth, kRows = 4;

  static bool fits(const L2Plan& p) {
    return !p.fp64 && Batch::fits(p.x) && Batch::fits(p.grad) && Batch::fits(p.x_adv) &&
           Delta::fits(p.delta) && Parameter::fits(p.scale) && Parameter::fits(p.low) &&
           Parameter::fits(p.high);
  }
};

struct General {
  using A = double;
  using Delta = Strided<A>;
  using Parameter = Strided<A>;
  static constexpr int kWidth = 1, kRows = 1;

  struct Batch : Strided<A> {
    using Strided<A>::Strided;

    template <class F>
    SAT_HD void typed(F f) const {
      f(*this);
    }
  };
};

// A thread's place. One that lies past the last heap has no work, but meets the barriers.
struct Member {
  bool works;
  int slice, rank, team;  // `rank` counts within the team, and `team` within the block
  int64_t heap, part, position, row, rows;
};

struct Teams : HeapShape {
  int slices, size, per_block;  // `size` is in threads
  int64_t parts, stride;        // a thread's packs are `stride` positions apart

  SAT_HD void locate(const Thread& t, int pack_width, Member& m) const {
    m.team = t.y / slices;
    m.slice = t.y - m.team * slices;
    m.rank = m.slice * t.width + t.x;
    const int64_t index = t.block * per_block + m.team;
    m.heap = index / parts;
    m.part = index - m.heap * parts;
    m.works = m.heap < heaps;
    m.position = (m.part * t.width + t.x) * pack_width;
    m.row = begin(m.heap) + m.slice;
    m.rows = end(m.heap) - m.row;
  }
};

// Adds up a team's Moments in shared memory, with a barrier before fold() and one before total().
template <class A>
struct Tally {
  static constexpr int kFolded = 16;
  Moments<A>* slots;
  int size;

  SAT_HD Tally(const Thread& t, const Teams& teams, const Member& m)
      : slots(static_cast<Moments<A>*>(t.shared) + m.team * teams.size), size(teams.size) {}

  SAT_HD static Moments<A> sum(const Moments<A>* items, int64_t first, int64_t end, int step) {
    Moments<A> result{};
    SAT_NO_UNROLL
    for (int64_t i = first; i < end; i += step) result.add(items[i]);
    return result;
  }

  SAT_HD void fold(int rank) const {
    if (rank < kFolded) slots[rank] = sum(slots, rank, size, kFolded);
  }
  SAT_HD Moments<A> total() const { return sum(slots, 0, lesser(size, int{kFolded}), 1); }
};

// f(values) for each of a thread's rows. Several are requested before the first is used.
template <int kRows, class Rows, class F>
SAT_HD void each_row(const Rows& rows, const Member& m, int slices, int64_t position, F f) {
  auto from = rows.cursor(m.row, position, slices);
  SAT_NO_UNROLL
  for (int64_t left = m.rows; left > 0; left -= kRows * slices) {
    const int near = static_cast<int>(lesser<int64_t>(left, kRows * slices));
    typename Rows::Raw raw[kRows];
    SAT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r * slices < near) raw[r] = from.load(0), from.advance();
    }
    SAT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r * slices < near) f(Rows::unpack(raw[r]));
    }
  }
}

template <class Rows>
SAT_HD auto load(const Rows& rows, int64_t row, int64_t position) {
  return Rows::unpack(rows.cursor(row, position).load(0));
}

// With several slices a thread has only one pack, since the slices' sums meet at a barrier.
template <class Access>
struct Measure {
  using A = typename Access::A;
  using Values = Pack<A, Access::kWidth>;
  static constexpr int kPhases = 4, kWidth = Access::kWidth;
  static constexpr int kSlotBytes = sizeof(Moments<A>) + sizeof(Values);

  struct State : Member {
    Moments<A> moments;
  };

  Teams teams;
  bool has_grad;
  typename Access::Batch grad;
  typename Access::Delta delta, sum;
  typename Access::Parameter scale;
  Moments<A>* moments;

  SAT_HD void phase(int index, const Thread& t, State& s) const {
    if (index == 0) teams.locate(t, kWidth, s), s.moments = {};
    if (!s.works) return;
    const Tally<A> tally(t, teams, s);
    void* const past_tallies = static_cast<Moments<A>*>(t.shared) + t.width * t.height;
    Values* const own = static_cast<Values*>(past_tallies) + t.y * t.width + t.x;
    if (index == 0) {
      SAT_NO_UNROLL
      for (int64_t at = s.position; at < teams.positions; at += teams.stride) {
        if (teams.slices == 1) {
          const Values start = load(delta, s.heap, at);
          measure(s, at, start, sum_slice(s, at));
        } else {
          *own = sum_slice(s, at);
        }
      }
    }
    if (index == 1) {
      if (teams.slices > 1 && s.slice == 0 && s.position < teams.positions) {
        Values total = *own;
        for (int k = 1; k < teams.slices; ++k) add(total, own[k * t.width]);
        measure(s, s.position, load(delta, s.heap, s.position), total);
      }
      tally.slots[s.rank] = s.moments;
    }
    if (index == 2) tally.fold(s.rank);
    if (index == 3 && s.rank == 0) moments[s.heap * teams.parts + s.part] = tally.total();
  }

  SAT_HD static void add(Values& total, Values term) {
    SAT_UNROLL
    for (int i = 0; i < kWidth; ++i) total.lane[i] += finite_or_zero(term.lane[i]);
  }

  SAT_HD Values sum_slice(const State& s, int64_t at) const {
    Values total{};
    if (!has_grad) return total;
    grad.typed([&](const auto& rows) {
      each_row<Access::kRows>(rows, s, teams.slices, at, [&](Values g) { add(total, g); });
    });
    return total;
  }

  SAT_HD void measure(State& s, int64_t at, Values start, Values total) const {
    if (teams.sharedness > 1) total = sum.cursor(s.heap, at).store(0, total);
    const Values factor = scale.load(s.heap, at);
    SAT_UNROLL
    for (int i = 0; i < kWidth; ++i) s.moments.add(start.lane[i], total.lane[i], factor.lane[i]);
  }
};

template <class Access>
struct Advance {
  using A = typename Access::A;
  using Values = Pack<A, Access::kWidth>;
  static constexpr int kPhases = 4, kWidth = Access::kWidth, kSlotBytes = sizeof(Moments<A>);

  struct State : Member {
    Values first;  // read before the barriers, since the first slice overwrites it after them
  };

  Teams teams;
  HeapOp op;
  DType delta_dtype;
  typename Access::Batch sum, x, x_adv;
  typename Access::Delta delta;
  typename Access::Parameter scale, low, high;
  Operand step_size, eps;
  const Moments<A>* moments;

  SAT_HD void phase(int index, const Thread& t, State& s) const {
    if (index == 0) teams.locate(t, kWidth, s);
    if (!s.works) return;
    const Tally<A> tally(t, teams, s);
    if (index == 0) {
      if (s.position < teams.positions) s.first = load(delta, s.heap, s.position);
      const Moments<A>* const parts = moments + s.heap * teams.parts;
      tally.slots[s.rank] = tally.sum(parts, s.rank, teams.parts, teams.size);
    }
    if (index == 1) tally.fold(s.rank);
    if (index == 2 && s.rank == 0) {
      const auto move =
          Move<A>::from(tally.total(), of_heap(step_size, s.heap), of_heap(eps, s.heap));
      memcpy(static_cast<void*>(tally.slots), &move, sizeof(move));
    }
    if (index == 3) {
      Move<A> move;
      memcpy(&move, static_cast<void*>(tally.slots), sizeof(move));
      SAT_NO_UNROLL
      for (int64_t at = s.position; at < teams.positions; at += teams.stride) {
        const Values now = moved(s, at, move);
        if (applies(op)) apply(s, at, now);
        if (s.slice == 0) delta.cursor(s.heap, at).store(0, now);
      }
    }
  }

  // Images get the perturbation as it will be stored.
  SAT_HD Values moved(const State& s, int64_t at, Move<A> move) const {
    Values v = at == s.position ? s.first : load(delta, s.heap, at), g{};
    if (sums(op)) sum.typed([&](const auto& rows) { g = load(rows, s.heap, at); });
    const Values factor = scale.load(s.heap, at);
    SAT_UNROLL
    for (int i = 0; i < kWidth; ++i) v.lane[i] = move(v.lane[i], g.lane[i], factor.lane[i]);
    if constexpr (std::is_same_v<Access, General>) v.lane[0] = rounded(v.lane[0], delta_dtype);
    return v;
  }

  SAT_HD void apply(const State& s, int64_t at, Values now) const {
    const Values lows = low.load(s.heap, at), highs = high.load(s.heap, at);
    x_adv.typed([&](const auto& outputs) {
      auto to = outputs.cursor(s.row, at, teams.slices);
      x.typed([&](const auto& images) {
        each_row<Access::kRows>(images, s, teams.slices, at, [&](Values v) {
          SAT_UNROLL
          for (int i = 0; i < kWidth; ++i) {
            v.lane[i] = applied(v.lane[i], now.lane[i], lows.lane[i], highs.lane[i]);
          }
          to.store(0, v);
          to.advance();
        });
      });
    });
  }
};

template <class Access>
void start(const L2Plan& p, void* stream) {
  const int64_t columns = ceil_div(p.positions, Access::kWidth);
  // Every team reads all of its heap's Moments, which must stay little beside the team's own work.
  const auto worthwhile = static_cast<int64_t>(std::sqrt(p.positions * p.sharedness / 16));
  const int64_t max_parts = clamp<int64_t>(worthwhile, 1, p.max_parts);
  int slices = count_slices(p.heaps * columns, p.sharedness);
  while (slices > 1 && ceil_div(columns, kMaxThreads / slices) > max_parts) slices /= 2;
  int width = kMaxThreads / slices;
  while (width / 2 >= columns) width /= 2;
  const int64_t tiles = ceil_div(columns, width);
  const int64_t parts = ceil_div(tiles, ceil_div(tiles, max_parts));

  const int height = kMaxThreads / width;
  const Teams teams{
      p, slices, width * slices, height / slices, parts, parts * width * Access::kWidth};
  const auto run = [&]<class Kernel>(const Kernel& kernel) {
    const int64_t blocks = ceil_div(p.heaps * parts, teams.per_block);
    launch(kernel, {blocks, width, height, kMaxThreads * Kernel::kSlotBytes}, stream);
  };
  auto* const moments = static_cast<Moments<typename Access::A>*>(p.moments);
  run(Measure<Access>{teams, sums(p.op), p.grad, p.delta, p.sum, p.scale, moments});
  run(Advance<Access>{teams, p.op, p.delta.dtype, p.sum, p.x, p.x_adv, p.delta, p.scale, p.low,
                      p.high, p.step_size, p.eps, moments});
}

}  // namespace

void run(const L2Plan& plan, void* stream) {
  if (plan.rows == 0) return;
  if (Fast<4>::fits(plan)) return start<Fast<4>>(plan, stream);
  if (Fast<1>::fits(plan)) return start<Fast<1>>(plan, stream);
  start<General>(plan, stream);
}

}  // namespace sat::cuda
