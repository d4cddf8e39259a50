// Threads share out tiles of pixels. Logits are read once, into the cache, and each exp is taken
// once. Loops run across the pixels of a tile, or across the classes when those are many and dense.
#include "core/cross_entropy.h"

#include <atomic>
#include <memory>

#include "cpu/stream.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace sat::cpu {
namespace {

constexpr int64_t kMaxTile = 512;
constexpr int64_t kTileLogits = 16384;
constexpr int kManyClasses = 96;

bool across_classes(const LossPlan& plan) {
  return plan.classes >= kManyClasses && plan.logits_class_stride == 1;
}

template <class F>
void for_each_tile(const LossPlan& plan, int64_t size, int64_t begin, int64_t end, F f) {
  const int64_t tiles = ceil_div(plan.positions, size);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t first = item % tiles * size;
    f(Tile{item / tiles, first, lesser(size, plan.positions - first)});
  }
}

void load_labels(const LossPlan& plan, Tile tile, int64_t* labels) {
  with_integers(plan.target.dtype, plan.target.data,
                [&](auto* items) { gather(labels, items, plan.target, tile); });
}

void require_valid_labels(const LossPlan& plan) {
  std::atomic<int64_t> invalid = 0;  // 0 is always a class
  const int64_t count = plan.rows * ceil_div(plan.positions, kMaxTile);
  parallel_for(count, kGrain / kMaxTile, [&](int64_t begin, int64_t end) {
    int64_t labels[kMaxTile];
    for_each_tile(plan, kMaxTile, begin, end, [&](Tile tile) {
      load_labels(plan, tile, labels);
      const int64_t found = vectorised([&, options = LossOptions(plan)] {
        int64_t total = 0;
        for (int64_t i = 0; i < tile.size; ++i) total += options.classify(labels[i]) == kInvalid;
        return total;
      });
      for (int64_t i = 0; found && i < tile.size; ++i) {
        if (plan.classify(labels[i]) == kInvalid) invalid = labels[i];
      }
    });
  });
  require(invalid == 0, "target holds the label ", invalid.load(), " but there are ", plan.classes,
          " classes and ignore_index is ", plan.ignore_index);
}

template <class T>
class LossWorker {
  using A = Wide<T>;

 public:
  LossWorker(const LossPlan& plan, int64_t tile_size)
      : plan_(plan),
        across_classes_(across_classes(plan)),
        pixel_step_(across_classes_ ? plan.classes : 1),
        // The padding keeps the planes of a tile out of each other's cache sets.
        class_step_(across_classes_ ? 1 : tile_size + 16),
        storage_(new A[(tile_size + 16) * plan.classes + plan.classes]),
        z_(storage_.get() + plan.classes),
        weight_(storage_.get()),
        cap_(plan.cap),
        upstream_(plan.upstream) {
    const A* given = static_cast<const A*>(plan.weight);
    for (int c = 0; c < plan.classes; ++c) total_weight_ += weight_[c] = given ? given[c] : 1;
  }

  void operator()(Tile tile) {
    load_logits(tile);
    pick_labels(tile);
    across_classes_ ? reduce_each_pixel(tile.size) : reduce_planes(tile);
    finish(tile);
    if (plan_.grad.data) write_gradient(tile);
  }

 private:
  void load_logits(Tile tile) {
    const T* logits = static_cast<const T*>(plan_.logits.data);
    if (across_classes_) {
      for (int64_t i = 0; i < tile.size; ++i) {
        const T* pixel = logits + plan_.logits.index(tile.row, tile.begin + i);
        convert_n(z_ + i * pixel_step_, pixel, plan_.classes);
      }
    } else {
      for (int c = 0; c < plan_.classes; ++c) {
        gather(z_ + c * class_step_, logits + c * plan_.logits_class_stride, plan_.logits, tile);
      }
    }
  }

  void pick_labels(Tile tile) {
    int64_t labels[kMaxTile];
    load_labels(plan_, tile, labels);
    for (int64_t i = 0; i < tile.size; ++i) {
      const int c = greater(label_[i] = plan_.classify(labels[i]), 0);
      z_label_[i] = z_[i * pixel_step_ + c * class_step_];
      label_weight_[i] = weight_[c];
    }
  }

  // Both reductions leave exp(z - max) in place of z.
  void reduce_planes(Tile tile) {
    const int64_t n = tile.size, next = plan_.logits.index(tile.row, tile.begin + n);
    const int64_t plane = plan_.logits_class_stride == 1 ? n : plan_.logits_class_stride;
    convert_n(max_, z_, n);
    for (int c = 1; c < plan_.classes; ++c) {
      simd_for(n,
               [this, z = z_ + c * class_step_](int64_t i) { max_[i] = greater(max_[i], z[i]); });
    }
    simd_for(n, [this](int64_t i) { others_[i] = spread_[i] = 0; });
    for (int c = 0; c < plan_.classes; ++c) {
      // The next tile arrives while this loop is busy with exp.
      prefetch(static_cast<const T*>(plan_.logits.data), next + c * plane, n);
      simd_for(n, [this, c, z = z_ + c * class_step_, weight = weight_[c]](int64_t i) {
        const A below = z[i] - max_[i], e = exp_nonpositive(below);
        z[i] = e;
        others_[i] += label_[i] == c ? A(0) : e;
        spread_[i] -= weight * below;
      });
    }
  }

  void reduce_each_pixel(int64_t n) {
    for (int64_t i = 0; i < n; ++i) {
      vectorised([this, i, z = z_ + i * pixel_step_, weight = weight_, classes = plan_.classes] {
        const int label = label_[i];
        A max = z[0], others = 0, spread = 0;
#pragma omp simd reduction(max : max)
        for (int c = 0; c < classes; ++c) max = z[c] > max ? z[c] : max;
#pragma omp simd reduction(+ : others, spread)
        for (int c = 0; c < classes; ++c) {
          const A below = z[c] - max, e = exp_nonpositive(below);
          z[c] = e;
          others += label == c ? A(0) : e;
          spread -= weight[c] * below;
        }
        max_[i] = max, others_[i] = others, spread_[i] = spread;
      });
    }
  }

  void finish(Tile tile) {
    const A hard = plan_.hard, soft = plan_.soft;
    const A *cap = cap_(tile), *upstream = upstream_(tile), weight = total_weight_;
    simd_for(tile.size, [=, this](int64_t i) {
      const PixelLoss<A> pixel =
          pixel_loss<A>({max_[i], others_[i], spread_[i], weight}, label_[i], z_label_[i],
                        label_weight_[i], cap[i], upstream[i], hard, soft);
      loss_[i] = pixel.loss;
      scale_[i] = pixel.scale;
      shift_[i] = pixel.shift;
      label_gradient_[i] = pixel.label_gradient;
    });
    store(plan_.loss, tile, loss_);
  }

  void write_gradient(Tile tile) {
    T* const grad = static_cast<T*>(plan_.grad.data);
    if (across_classes_) {
      for (int64_t i = 0; i < tile.size; ++i) {
        A* const e = z_ + i * pixel_step_;
        simd_for(plan_.classes, [e, w = weight_, scale = scale_[i], shift = shift_[i]](int64_t c) {
          e[c] = class_gradient(e[c], w[c], scale, shift);
        });
        if (label_[i] >= 0) e[label_[i]] = label_gradient_[i];
        copy_run(grad + plan_.grad.index(tile.row, tile.begin + i), plan_.grad_class_stride, e, 1,
                 plan_.classes);
      }
    } else {
      for (int c = 0; c < plan_.classes; ++c) {
        A* const e = z_ + c * class_step_;
        simd_for(tile.size, [this, c, e, weight = weight_[c]](int64_t i) {
          const A own = label_gradient_[i];
          const A other = class_gradient(e[i], weight, scale_[i], shift_[i]);
          e[i] = label_[i] == c ? own : other;
        });
        scatter(grad + c * plan_.grad_class_stride, plan_.grad, tile, e);
      }
    }
  }

  const LossPlan& plan_;
  const bool across_classes_;
  const int64_t pixel_step_, class_step_;  // of z_
  const std::unique_ptr<A[]> storage_;
  A *const z_, *const weight_;
  A total_weight_ = 0;
  Parameter<A, kMaxTile> cap_, upstream_;
  alignas(64) int label_[kMaxTile];
  alignas(64) A z_label_[kMaxTile], label_weight_[kMaxTile];
  alignas(64) A max_[kMaxTile], others_[kMaxTile], spread_[kMaxTile];
  alignas(64) A loss_[kMaxTile], scale_[kMaxTile], shift_[kMaxTile], label_gradient_[kMaxTile];
};

}  // namespace

void run(const LossPlan& plan) {
  if (plan.rows == 0) return;
  require_valid_labels(plan);
  const int64_t fitting = kTileLogits / plan.classes;
  const int64_t size = lesser(
      plan.positions, across_classes(plan) ? greater<int64_t>(fitting, 1)
                                           : clamp<int64_t>(fitting / 32 * 32, 32, kMaxTile));
  with_floats(plan.logits.dtype, nullptr, [&]<class T>(T*) {
    parallel_for(plan.rows * ceil_div(plan.positions, size), ceil_div(kGrain, size * plan.classes),
                 [&](int64_t begin, int64_t end) {
                   LossWorker<T> worker(plan, size);
                   for_each_tile(plan, size, begin, end, std::ref(worker));
                 });
  });
}

}  // namespace sat::cpu
