// The loss on every backend, against the textbook formula in double.
#include "core/cross_entropy.h"

#include "checks/harness.h"

namespace sat::checks {
namespace {

using enum DType;

constexpr int64_t kVoid = -1;

void run(const LossPlan& plan) {
  schedule.on_cuda_grid ? cuda::run(plan, nullptr) : cpu::run(plan);
}

bool close(double actual, double expected, DType dtype) {
  const double relative = dtype == bf16 ? 4e-3 : dtype == f16 ? 5e-4 : 0;
  return std::abs(actual - expected) <=
         relative * std::abs(expected) + (dtype == f64 ? 1e-12 : 1e-5) * (1 + std::abs(expected));
}

void check_case(const Index& sizes, DType dtype, Layout layout, bool every_option) {
  const int64_t classes = sizes[1];
  const DType wide = dtype == f64 ? f64 : f32;
  Index pixels = sizes, per_image(sizes.size() - 1, 1);
  pixels.erase(pixels.begin() + 1);
  per_image[0] = sizes[0];
  const Layout pixel_layout = layout == Layout::channels_last ? Layout::contiguous : layout;
  const Tensor logits = Tensor(sizes, dtype, layout).randomise(-4, 4);
  const Tensor target =
      Tensor(pixels, every_option ? i16 : i64, pixel_layout).randomise(kVoid, classes - 1, 1);
  const Tensor cap = every_option ? Tensor(per_image, f32).randomise(3, 9) : INFINITY;
  const Tensor weight = every_option ? Tensor({classes}, wide).randomise(0, 2) : 1;
  const Tensor upstream = every_option ? Tensor(pixels, wide, pixel_layout).randomise(-1, 1) : 1;
  const double smoothing = every_option ? 0.125 : 0;

  Tensor expected_loss(pixels, f64), expected_grad(sizes, f64);
  for_each_index(pixels, [&](const Index& pixel) {
    const auto label = static_cast<int64_t>(target.at(pixel));
    if (label == kVoid) return;
    Index element = pixel;
    element.insert(element.begin() + 1, 0);
    const auto of = [&](int64_t c) -> Index& { return element[1] = c, element; };
    const auto mass = [&](int64_t c) {
      return weight.at({c}) * (smoothing / classes + (c == label) * (1 - smoothing));
    };
    double total = 0, loss = 0, masses = 0;
    for (int64_t c = 0; c < classes; ++c) total += std::exp(logits.at(of(c))), masses += mass(c);
    if (std::log(total) - logits.at(of(label)) > cap.at(pixel)) {
      return expected_loss.set(pixel, weight.at({label}) * cap.at(pixel));
    }
    for (int64_t c = 0; c < classes; ++c) {
      const double p = std::exp(logits.at(of(c))) / total;
      loss -= mass(c) * std::log(p);
      expected_grad.set(of(c), upstream.at(pixel) * (masses * p - mass(c)));
    }
    expected_loss.set(pixel, loss);
  });

  std::ostringstream name;
  name << Shape(sizes) << ", dtype " << int(dtype) << ", layout " << int(layout) << ", options "
       << every_option;
  on_every_backend(name.str(), [&] {
    for (const bool with_grad : {false, true}) {
      const Tensor loss = Tensor(pixels, wide).randomise(7, 7);
      const Tensor grad = with_grad ? Tensor(sizes, dtype, layout).randomise(7, 7) : 0;
      run(plan_cross_entropy(loss, grad, logits, target, cap, weight, upstream, kVoid, smoothing));
      for_each_index(pixels, [&](const Index& i) {
        expect(close(loss.at(i), expected_loss.at(i), wide), "the loss");
      });
      if (!with_grad) continue;
      for_each_index(sizes, [&](const Index& i) {
        expect(close(grad.at(i), expected_grad.at(i), dtype), "the gradient");
      });
    }
  });
}

// The CPU refuses such labels. A GPU cannot without a sync, and must stay in bounds.
void check_invalid_labels(int64_t classes) {
  const Tensor logits = Tensor({8, classes}, f32).randomise(-1, 1), weight({classes}, f32);
  const Tensor target = Tensor({8}, i64).randomise(-2, classes, classes + 2);
  const Tensor loss({8}, f32), grad = Tensor({8, classes}, f32).randomise(7, 7);
  const LossPlan plan =
      plan_cross_entropy(loss, grad, logits, target, Tensor(9), weight, Tensor(1), kVoid, 0.1);
  cuda::run(plan, nullptr);
  for_each_index({8, classes}, [&](const Index& i) {
    expect(std::isnan(loss.at(i)) && grad.at(i) == 0, "an invalid label's loss and gradient");
  });
}

// More than 2^32 logits, of which only the last tiles are run.
void check_huge(Layout layout, int64_t positions) {
  schedule.tail_only = true;
  on_every_backend("huge logits", [&] {
    const Index sizes{2, 5, positions};
    const Tensor logits(sizes, bf16, layout), grad(sizes, bf16, layout);
    const Tensor loss({2, positions}, f32), target({2, positions}, u8);
    run(plan_cross_entropy(loss, grad, logits, target, Tensor(9), Tensor(1), Tensor(1), kVoid, 0));
    expect(close(loss.at({1, positions - 1}), std::log(5), f32), "the last loss");
    expect(close(grad.at({1, 4, positions - 1}), 0.2, bf16), "the last gradient");
  });
  schedule.tail_only = false;
}

}  // namespace

void check_all() {
  using enum Layout;
  const Index shapes[] = {{2, 19, 8, 17}, {2, 3, 23, 25}, {136, 10}, {3, 1000}, {2, 32, 3, 4},
                          {1, 200, 40},   {5, 1},         {0, 4},    {2, 4, 0}};
  for (const Index& sizes : shapes) {
    for (const DType dtype : {f32, bf16, f16, f64}) {
      for (const Layout layout : {contiguous, channels_last, unaligned, scrambled}) {
        for (const bool every_option : {false, true})
          check_case(sizes, dtype, layout, every_option);
      }
    }
  }
  for (const int64_t classes : {10, 1000}) check_invalid_labels(classes);
  for (const Layout layout : {contiguous, channels_last, unaligned}) {
    check_huge(layout, int64_t{1} << 31);
  }
}

}  // namespace sat::checks
