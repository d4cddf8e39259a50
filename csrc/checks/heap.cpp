// The heap ops on every backend, against loops over indices that share no code with them.
#include "core/heap.h"

#include <algorithm>

#include "checks/harness.h"

namespace sat::checks {
namespace {

using enum DType;

void run(const HeapPlan& plan) {
  schedule.on_cuda_grid ? cuda::run(plan, nullptr) : cpu::run(plan);
}

struct Types {
  DType delta, x, model;
};

// Bit d of `varying` makes the value vary along dimension d; with no bits it is a number.
Tensor parameter(Index sizes, unsigned varying, Layout layout, double low, double high) {
  if (varying == 0) return high;
  for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = varying >> d & 1 ? sizes[d] : 1;
  return Tensor(sizes, f32, layout).randomise(low, high);
}

void check_case(const Index& sizes, int64_t sharedness, Types types, Layout layout,
                unsigned varying) {
  Index heaps = sizes;
  heaps[0] = (sizes[0] + sharedness - 1) / sharedness;
  const auto in_heap = [&](Index i) { return i[0] /= sharedness, i; };
  const Tensor x = Tensor(sizes, types.x, layout).randomise(0, 1);
  const Tensor grad = Tensor(sizes, types.model, layout).randomise(-1, 1);
  const Tensor direction = Tensor(heaps, types.model, layout).randomise(-1, 1);
  const Tensor start = Tensor(heaps, f64).randomise(-1, 1);
  const Tensor step = parameter(heaps, varying, layout, -0.25, 0.25);
  const Tensor eps = parameter(heaps, varying, layout, 0, 0.5);
  const Tensor low = parameter(heaps, varying, layout, 0, 0.25);
  const Tensor high = parameter(heaps, varying, layout, 0.5, 1);
  Tensor sum(heaps, f64);
  for_each_index(sizes, [&](const Index& i) {
    const Index heap = in_heap(i);
    sum.set(heap, sum.at(heap) + grad.at(i));
  });

  const auto moved = [&](const Index& i, double g) {
    return std::clamp(start.at(i) + step.at(i) * ((g > 0) - (g < 0)), -eps.at(i), eps.at(i));
  };
  // Runs an op on fresh outputs and compares them with the definition.
  const auto check = [&](const char* name, auto plan, auto expected_delta) {
    Tensor delta(heaps, types.delta, layout), x_adv(sizes, types.model, layout);
    for_each_index(heaps, [&](const Index& i) { delta.set(i, start.at(i)); });
    const HeapPlan planned = plan(delta, x_adv);
    run(planned);
    for_each_index(heaps, [&](const Index& i) {
      expect(delta.at(i) == rounded(expected_delta(i), types.delta), name);
    });
    if (!applies(planned.op)) return;
    for_each_index(sizes, [&](const Index& i) {
      const Index heap = in_heap(i);
      const double expected = std::clamp(x.at(i) + delta.at(heap), low.at(heap), high.at(heap));
      expect(x_adv.at(i) == rounded(expected, types.model), name);
    });
  };

  std::ostringstream name;
  name << Shape(sizes) << ", sharedness " << sharedness << ", dtypes " << int(types.delta)
       << int(types.x) << int(types.model) << ", layout " << int(layout) << ", varying " << varying;
  on_every_backend(name.str(), [&] {
    check(
        "heap_sum", [&](View out, View) { return plan_heap_sum(out, grad, sharedness, false); },
        [&](const Index& i) { return sum.at(i); });
    check(
        "heap_apply",
        [&](View delta, View out) { return plan_heap_apply(out, x, delta, sharedness, low, high); },
        [&](const Index& i) { return start.at(i); });
    check(
        "sign_step", [&](View delta, View) { return plan_sign_step(delta, direction, step, eps); },
        [&](const Index& i) { return moved(i, direction.at(i)); });
    check(
        "linf_clip", [&](View delta, View) { return plan_linf_clip(delta, eps); },
        [&](const Index& i) { return moved(i, 0); });
    check(
        "heap_step",
        [&](View delta, View x_adv) {
          return plan_heap_step(delta, x_adv, x, grad, sharedness, step, eps, low, high);
        },
        [&](const Index& i) { return moved(i, sum.at(i)); });
  });
}

// More than 2^32 elements, of which only the last tiles are run.
void check_huge(const Index& sizes, int64_t sharedness, const Tensor& eps) {
  const Index heaps{sizes[0] / sharedness, sizes[1], sizes[2]};
  const Index last{sizes[0] - 1, sizes[1] - 1, sizes[2] - 1};
  schedule.tail_only = true;
  on_every_backend("a huge batch", [&] {
    Tensor delta(heaps, f32), x(sizes, bf16), x_adv(sizes, bf16);
    x.set(last, 0.5);
    run(plan_heap_step(delta, x_adv, x, x, sharedness, Tensor(1), eps, Tensor(0), Tensor(1)));
    expect(x_adv.at(last) == 0.5 + eps.at(last), "the last element");
  });
  schedule.tail_only = false;
}

}  // namespace

void check_all() {
  using enum Layout;
  const Types all_types[] = {{f32, f32, f32}, {f32, bf16, bf16}, {f32, f32, bf16}, {f32, f16, f16},
                             {f32, f32, f16}, {f64, f64, f64},   {bf16, f16, f32}};
  const std::pair<Index, int64_t> small[] = {
      {{7, 3, 4, 6}, 3}, {{5, 3, 5, 7}, 1}, {{3, 3, 4, 4}, 1}, {{131, 2, 2, 2}, 130},
      {{9}, 2},          {{0, 3}, 4},       {{2, 0}, 1},       {{3, 2, 3, 2, 5}, 8}};
  const unsigned variations[] = {0, 0b0001, 0b0010, 0b1100, 0b1111, 0b1010};
  unsigned turn = 0;
  for (const auto& [sizes, sharedness] : small) {
    for (const Types types : all_types) {
      for (const Layout layout : {contiguous, channels_last, unaligned, scrambled}) {
        check_case(sizes, sharedness, types, layout, variations[turn++ % 11 % 6]);
      }
    }
  }
  // Several tiles to a row, the last one partial.
  for (const unsigned varying : variations) {
    check_case({3, 3, 36, 47}, 2, all_types[turn++ % 7], channels_last, varying);
    check_case({2, 3, 61, 53}, 1, all_types[turn++ % 7], contiguous, varying);
  }
  check_case({40, 3, 32, 32}, 32, all_types[1], contiguous, 0);

  const Tensor per_channel = Tensor({1, 3, 1}, f32).randomise(0.125, 0.25);
  check_huge({2, 3, int64_t{1} << 31}, 1, 0.25);
  check_huge({2, 3, int64_t{1} << 31}, 2, per_channel);
  check_huge({16, 3, int64_t{1} << 27}, 4, per_channel);
}

}  // namespace sat::checks
