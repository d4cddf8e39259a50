// The l2 ops on every backend, against loops over indices that share no code with them.
#include "core/l2.h"

#include <algorithm>

#include "checks/harness.h"

namespace sat::checks {
namespace {

using enum DType;

void run(const L2Plan& plan) { schedule.on_cuda_grid ? cuda::run(plan, nullptr) : cpu::run(plan); }

struct Types {
  DType delta, x, model;
};

// Bit d of `varying` makes the value vary along dimension d; with no bits it is a number.
Tensor parameter(Index sizes, unsigned varying, Layout layout, double low, double high,
                 double step) {
  if (varying == 0) return high;
  for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = varying >> d & 1 ? sizes[d] : 1;
  return Tensor(sizes, f32, layout).randomise(low, high, step);
}

// No larger than it must be, and full of NaNs, so that reading what was never written shows.
Tensor workspace(int64_t heaps, int64_t sum_bytes) {
  const int64_t size = l2_workspace_size(heaps, sum_bytes);
  Tensor bytes({size}, u8);
  std::fill_n(static_cast<uint8_t*>(View(bytes).data), size, 0xff);
  return bytes;
}

void check_case(const Index& sizes, int64_t sharedness, Types types, Layout layout,
                unsigned varying) {
  Index heaps = sizes;
  heaps[0] = (sizes[0] + sharedness - 1) / sharedness;
  const auto in_heap = [&](Index i) { return i[0] /= sharedness, i; };
  const Tensor x = Tensor(sizes, types.x, layout).randomise(0, 1);
  const Tensor grad = Tensor(sizes, types.model, layout).randomise(-1, 1);
  const Tensor direction = Tensor(heaps, types.model, layout).randomise(-1, 1);
  const Tensor start = Tensor(heaps, f64).randomise(-0.25, 0.25);
  const Tensor step = parameter(heaps, varying & 1, layout, -2, 2, 0.25);
  const Tensor eps = parameter(heaps, varying & 1, layout, 0, 4, 0.5);
  const Tensor scale = parameter(heaps, varying, layout, 0, varying ? 2 : 1, 0.5);
  const Tensor low = parameter(heaps, varying, layout, 0, 0.25, 0.125);
  const Tensor high = parameter(heaps, varying, layout, 0.5, 1, 0.125);
  Tensor sum(heaps, f64);
  for_each_index(sizes, [&](const Index& i) {
    const Index heap = in_heap(i);
    sum.set(heap, sum.at(heap) + grad.at(i));
  });
  int64_t elements = 0;
  for_each_index(heaps, [&](const Index&) { ++elements; });

  const auto moved = [&](const Tensor& g) {
    const auto norms = [&](auto value) {
      std::vector<double> result(heaps[0]);
      for_each_index(heaps,
                     [&](const Index& i) { result[i[0]] = std::hypot(result[i[0]], value(i)); });
      return result;
    };
    const auto u = [&](const Index& i) { return scale.at(i) * g.at(i); };
    const auto lengths = norms(u);
    const auto z = [&](const Index& i) {
      if (scale.at(i) == 0) return 0.0;
      return start.at(i) / scale.at(i) + (u(i) == 0 ? 0 : step.at(i) * u(i) / lengths[i[0]]);
    };
    const auto radii = norms(z);
    Tensor result(heaps, f64);
    for_each_index(heaps, [&](const Index& i) {
      const double keep = radii[i[0]] > eps.at(i) ? eps.at(i) / radii[i[0]] : 1;
      result.set(i, scale.at(i) * z(i) * keep);
    });
    return result;
  };
  const Tensor clipped = moved(0), stepped = moved(direction), heap_stepped = moved(sum);

  const auto check = [&](const char* name, const View& g, bool images, const Tensor& expected) {
    Tensor delta(heaps, types.delta, layout), x_adv(sizes, types.model, layout);
    for_each_index(heaps, [&](const Index& i) { delta.set(i, start.at(i)); });
    const int64_t shared = images ? sharedness : 1, item = types.delta == f64 ? 8 : 4;
    run(plan_l2(delta, images ? x_adv : kUnused,
                workspace(heaps[0], shared > 1 ? item * elements : 0), images ? x : kUnused, g,
                shared, varying ? scale : View{"scale", 1}, step, eps, low, high));
    const double unit = types.delta == f64 ? 1e-12 : 1e-6;
    for_each_index(heaps, [&](const Index& i) {
      const double size = std::abs(expected.at(i));
      const double allowed = unit * (1 + size) + (types.delta == bf16 ? size / 256 : 0);
      expect(std::abs(delta.at(i) - expected.at(i)) <= allowed, name);
    });
    if (!images) return;
    for_each_index(sizes, [&](const Index& i) {
      const Index heap = in_heap(i);
      const double pixel = std::clamp(x.at(i) + delta.at(heap), low.at(heap), high.at(heap));
      expect(x_adv.at(i) == rounded(pixel, types.model), name);
    });
  };

  std::ostringstream name;
  name << Shape(sizes) << ", sharedness " << sharedness << ", dtypes " << int(types.delta)
       << int(types.x) << int(types.model) << ", layout " << int(layout) << ", varying " << varying;
  on_every_backend(name.str(), [&] {
    check("l2_clip", kUnused, false, clipped);
    check("l2_step", direction, false, stepped);
    check("l2_heap_step", grad, true, heap_stepped);
  });
}

// More than 2^32 elements, of which only the last heap is run.
void check_huge(int64_t sharedness) {
  const Index heaps{3 << 21, 1024}, sizes{heaps[0] * sharedness, 1024};
  const Index last{sizes[0] - 1, 1023};
  schedule.tail_only = true;
  on_every_backend("a huge batch", [&] {
    Tensor delta(heaps, f32), x(sizes, bf16), x_adv(sizes, bf16);
    const Tensor bytes({l2_workspace_size(heaps[0], 4 * heaps[0] * heaps[1])}, u8);
    x.set(last, 0.5);
    run(plan_l2(delta, x_adv, bytes, x, x, sharedness, Tensor(1), Tensor(1), Tensor(0.25),
                Tensor(0), Tensor(1)));
    expect(x_adv.at(last) == 0.75, "the last element");
  });
  schedule.tail_only = false;
}

}  // namespace

void check_all() {
  using enum Layout;
  const Types all_types[] = {{f32, f32, f32},  {f32, bf16, bf16}, {f32, f32, bf16}, {f32, f16, f16},
                             {f32, bf16, f16}, {f64, f64, f64},   {bf16, f16, f32}};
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
  // Several parts to a row, the last one partial.
  for (const unsigned varying : variations) {
    check_case({3, 3, 36, 47}, 2, all_types[turn++ % 7], channels_last, varying);
    check_case({2, 3, 21, 53}, 1, all_types[turn++ % 7], contiguous, varying);
  }
  check_case({40, 3, 20, 20}, 32, all_types[1], contiguous,
             0);  // slices, and threads that share a heap
  check_case({2, 3, 97, 89}, 2, all_types[0], contiguous, 0b0010);  // several tiles to a part
  check_case({2100, 4}, 1, all_types[0], contiguous, 0b0001);       // many heaps to a block
  check_huge(1);
  check_huge(2);
}

}  // namespace sat::checks
