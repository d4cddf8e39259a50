// Two kernels around the same per-pixel code. Staged is for dense batches with few classes, as in
// segmentation: logits and gradient cross the memory bus once each, 16 bytes at a time, in either
// layout. Split takes everything else, with several threads to a pixel when there are many classes.
#include "core/cross_entropy.h"
#include "cuda/launch.h"

namespace sat::cuda {
namespace {

// One thread's share of a pixel's logits: the classes first, first + step, and so on.
template <class T, class Index>
struct Share {
  using A = Wide<T>;
  const LossPlan& plan;
  const T* z;
  Index stride;
  int first, step;

  SAT_HD A logit(int c) const { return convert<A>(z[c * stride]); }

  // f(c, weight). Without smoothing only the label's weight matters, so none is loaded here.
  template <class F>
  SAT_HD void each_class(F f) const {
    if (plan.weight && plan.soft > 0) {
      for (int c = first; c < plan.classes; c += step) f(c, static_cast<const A*>(plan.weight)[c]);
    } else {
      SAT_UNROLL_4
      for (int c = first; c < plan.classes; c += step) f(c, A(1));
    }
  }

  SAT_HD A max() const {
    A result = -INFINITY;
    SAT_UNROLL_4
    for (int c = first; c < plan.classes; c += step) result = std::fmax(result, logit(c));
    return result;
  }

  SAT_HD ClassSums<A> sums(A max, int label) const {
    ClassSums<A> result{max, 0, 0, 0};
    each_class([&](int c, A weight) {
      const A below = logit(c) - max;
      result.others += c == label ? A(0) : exp_nonpositive(below);
      result.spread -= weight * below;
      result.weight += weight;
    });
    return result;
  }

  // `grad` may be the logits themselves.
  SAT_HD void write_gradient(T* grad, Index grad_stride, A max, int label,
                             PixelLoss<A> pixel) const {
    each_class([&](int c, A weight) {
      const A e = exp_nonpositive(logit(c) - max);
      assign(grad[c * grad_stride], class_gradient(e, weight, pixel.scale, pixel.shift));
    });
    if (label >= 0 && (label & (step - 1)) == first) {  // step is a power of two
      assign(grad[label * grad_stride], pixel.label_gradient);
    }
  }
};

// What a pixel needs besides its logits.
template <class A>
struct Pixel {
  int64_t row, position;
  int label;
  A label_weight, cap, upstream;

  SAT_HD void load(const LossPlan& plan) {
    const int64_t at = plan.target.index(row, position);
    label = plan.classify(with_integers(plan.target.dtype, plan.target.data,
                                        [at](auto* items) { return int64_t{items[at]}; }));
    label_weight = plan.weight ? static_cast<const A*>(plan.weight)[greater(label, 0)] : 1;
    cap = plan.cap.get<A>(row, position);
    upstream = plan.upstream.get<A>(row, position);
  }

  template <class Logits>
  SAT_HD PixelLoss<A> finish(const Logits& logits, ClassSums<A> sums) const {
    const LossPlan& plan = logits.plan;
    const PixelLoss<A> result = pixel_loss(sums, label, logits.logit(greater(label, 0)),
                                           label_weight, cap, upstream, A(plan.hard), A(plan.soft));
    if (logits.first == 0)
      static_cast<A*>(plan.loss.data)[plan.loss.index(row, position)] = result.loss;
    return result;
  }
};

// A block copies a tile of pixels to shared memory, where a thread turns each into its gradient.
// kPlanar: a plane for each class, as in a contiguous batch; otherwise a pixel's classes adjoin.
template <class T, bool kPlanar>
struct Staged {
  using A = Wide<T>;
  static constexpr int kPhases = 3, kTile = 128, kWidth = 16 / sizeof(T);
  using Chunk = Pack<T, kWidth>;

  struct State : Pixel<A> {
    int64_t begin;
    int size;  // of the tile
  };

  LossPlan plan;
  int64_t tiles;

  static int64_t shared_bytes(const LossPlan& plan) { return sizeof(T) * kTile * plan.classes; }

  static bool fits(const LossPlan& plan) {
    const auto chunked = [&](const Operand& operand, int64_t class_stride) {
      const bool dense = kPlanar ? operand.strides[0] == 1 && class_stride % kWidth == 0
                                 : operand.strides[0] == plan.classes && class_stride == 1;
      return !operand.data ||
             (operand.rank == 1 && dense && plan.positions * operand.strides[0] % kWidth == 0 &&
              operand.row_stride % kWidth == 0 && is_aligned(operand.data, sizeof(Chunk)));
    };
    // Pixels a multiple of 32 bytes apart would queue for a few banks of shared memory.
    return (kPlanar || plan.classes * sizeof(T) % 32 != 0) &&
           shared_bytes(plan) <= kMaxSharedBytes &&
           chunked(plan.logits, plan.logits_class_stride) &&
           chunked(plan.grad, plan.grad_class_stride);
  }

  // f(in shared memory, in the operand) for this thread's chunks of the tile.
  template <class F>
  SAT_HD void each_chunk(const Thread& t, const State& s, const Operand& operand,
                         int64_t class_stride, F f) const {
    T* const tile =
        static_cast<T*>(operand.data) + s.row * operand.row_stride + s.begin * operand.strides[0];
    const unsigned end = (kPlanar ? kTile : s.size) * plan.classes;
    for (unsigned i = t.x * kWidth; i < end; i += kTile * kWidth) {
      if (kPlanar && static_cast<int>(i % kTile) >= s.size) return;
      T* const global = tile + (kPlanar ? i / kTile * class_stride + i % kTile : i);
      f(static_cast<Chunk*>(t.shared) + i / kWidth, reinterpret_cast<Chunk*>(global));
    }
  }

  SAT_HD void phase(int index, const Thread& t, State& s) const {
    if (index == 0) {
      s.row = t.block / tiles;
      s.begin = (t.block - s.row * tiles) * kTile;
      s.size = static_cast<int>(lesser<int64_t>(kTile, plan.positions - s.begin));
      s.position = s.begin + t.x;
      each_chunk(t, s, plan.logits, plan.logits_class_stride,
                 [](Chunk* shared, Chunk* global) { copy_async(shared, global); });
      if (t.x < s.size) s.load(plan);
      await_copies();
    }
    if (index == 1 && t.x < s.size) {
      constexpr int kStride = kPlanar ? kTile : 1;
      T* const z = static_cast<T*>(t.shared) + (kPlanar ? t.x : t.x * plan.classes);
      const Share<T, int> logits{plan, z, kStride, 0, 1};
      const ClassSums<A> sums = logits.sums(logits.max(), s.label);
      const PixelLoss<A> pixel = s.finish(logits, sums);
      if (plan.grad.data) logits.write_gradient(z, kStride, sums.max, s.label, pixel);
    }
    if (index == 2 && plan.grad.data) {
      each_chunk(t, s, plan.grad, plan.grad_class_stride,
                 [](Chunk* shared, Chunk* global) { *global = *shared; });
    }
  }
};

// Each pixel's classes are split over some threads, whose parts meet in shared memory.
template <class T>
struct Split {
  using A = Wide<T>;
  static constexpr int kPhases = 3;

  struct State : Pixel<A> {
    const T* z;  // null past the last pixel
    A max;
  };

  LossPlan plan;
  bool classes_along_x;  // x goes where memory is dense

  SAT_HD void phase(int index, const Thread& t, State& s) const {
    const int part = classes_along_x ? t.x : t.y, parts = classes_along_x ? t.width : t.height;
    const int slot = classes_along_x ? t.y : t.x, slots = classes_along_x ? t.height : t.width;
    if (index == 0) {
      const int64_t pixel = t.block * slots + slot;
      s.row = pixel / plan.positions;
      s.position = pixel - s.row * plan.positions;
      s.z = nullptr;
      if (s.row >= plan.rows) return;
      s.z = static_cast<const T*>(plan.logits.data) + plan.logits.index(s.row, s.position);
      s.load(plan);
    }
    if (!s.z) return;

    const Share<T, int64_t> logits{plan, s.z, plan.logits_class_stride, part, parts};
    ClassSums<A>* const shared = static_cast<ClassSums<A>*>(t.shared) + slot;
    ClassSums<A>& own = shared[part * slots];
    if (index == 0) own.max = logits.max();
    if (index == 1) {
      s.max = shared->max;
      for (int k = 1; k < parts; ++k) s.max = std::fmax(s.max, shared[k * slots].max);
      // Field by field: other threads are still reading own.max.
      const ClassSums<A> sums = logits.sums(s.max, s.label);
      own.others = sums.others, own.spread = sums.spread, own.weight = sums.weight;
    }
    if (index == 2) {
      ClassSums<A> sums{s.max, 0, 0, 0};
      for (int k = 0; k < parts; ++k) {
        sums.others += shared[k * slots].others;
        sums.spread += shared[k * slots].spread;
        sums.weight += shared[k * slots].weight;
      }
      const PixelLoss<A> pixel = s.finish(logits, sums);
      if (!plan.grad.data) return;
      T* const grad = static_cast<T*>(plan.grad.data) + plan.grad.index(s.row, s.position);
      logits.write_gradient(grad, plan.grad_class_stride, s.max, s.label, pixel);
    }
  }
};

template <class T, bool kPlanar>
bool try_staged(const LossPlan& plan, void* stream) {
  using Kernel = Staged<T, kPlanar>;
  if (!Kernel::fits(plan)) return false;
  const int64_t tiles = ceil_div(plan.positions, Kernel::kTile);
  launch(Kernel{plan, tiles},
         {plan.rows * tiles, Kernel::kTile, 1, static_cast<int>(Kernel::shared_bytes(plan))},
         stream);
  return true;
}

template <class T>
void run_as(const LossPlan& plan, void* stream) {
  using A = Wide<T>;
  if constexpr (std::is_same_v<A, float>) {
    if (try_staged<T, true>(plan, stream) || try_staged<T, false>(plan, stream)) return;
  }
  // Every part reads all the others' sums, so a part should have about as many classes as that.
  const bool along_x = plan.logits_class_stride == 1;
  int parts = 1;
  while (parts < (along_x ? kMaxThreads : 8) && 2 * parts * parts <= plan.classes) parts *= 2;
  const int slots = kMaxThreads / parts;
  launch(Split<T>{plan, along_x},
         {ceil_div(plan.rows * plan.positions, slots), along_x ? parts : slots,
          along_x ? slots : parts, kMaxThreads * int{sizeof(ClassSums<A>)}},
         stream);
}

}  // namespace

void run(const LossPlan& plan, void* stream) {
  if (plan.rows == 0) return;
  switch (plan.logits.dtype) {
    case DType::f32: return run_as<float>(plan, stream);
    case DType::bf16: return run_as<BFloat16>(plan, stream);
    case DType::f16: return run_as<Half>(plan, stream);
    default: return run_as<double>(plan, stream);
  }
}

}  // namespace sat::cuda
