// The layer ops on every backend, against loops over indices that share no code with them.
#include "core/layers.h"

#include <algorithm>

#include "checks/harness.h"

namespace sat::checks {
namespace {

using enum DType;

void run(const LayerPlan& plan) {
  schedule.on_cuda_grid ? cuda::run(plan, nullptr) : cpu::run(plan);
}

Tensor batch(const Index& sizes, DType dtype) { return {sizes, dtype, Layout::channels_last}; }

void check_relu(const Index& sizes, DType dtype) {
  const auto random = [&] { return batch(sizes, dtype).randomise(-1, 1); };
  const Tensor x = random(), grad = random(), other = random();
  const Tensor scale = Tensor({sizes[1]}, f32).randomise(-2, 2);
  const Tensor shift = Tensor({sizes[1]}, f32).randomise(-1, 1);
  const auto check = [&](const char* name, auto plan, auto expected) {
    const Tensor out = random();
    run(plan(out));
    for_each_index(sizes,
                   [&](const Index& i) { expect(out.at(i) == rounded(expected(i), dtype), name); });
  };
  check(
      "scale_relu", [&](View out) { return plan_scale_relu(out, x, scale, shift); },
      [&](const Index& i) { return std::max(x.at(i) * scale.at({i[1]}) + shift.at({i[1]}), 0.); });
  check(
      "relu_backward", [&](View out) { return plan_relu_backward(out, x, grad, {"-"}, {"-"}); },
      [&](const Index& i) { return (x.at(i) > 0) * grad.at(i); });
  check(
      "relu_backward of a scaled sum",
      [&](View out) { return plan_relu_backward(out, x, grad, other, scale); },
      [&](const Index& i) {
        return (x.at(i) > 0) * (grad.at(i) + other.at(i)) * scale.at({i[1]});
      });
}

void check_pool(const Index& sizes, DType dtype, Index size, Index stride, Index padding) {
  Index pooled = sizes;
  for (int d : {0, 1}) pooled[2 + d] = (sizes[2 + d] + 2 * padding[d] - size[d]) / stride[d] + 1;
  const Tensor x = batch(sizes, dtype).randomise(-1, 0.5, 0.25);  // coarse, to make ties
  const Tensor grad = batch(pooled, dtype).randomise(-1, 1);
  const Tensor out = batch(pooled, dtype), winners = batch(pooled, dtype);
  const Tensor pulled = batch(sizes, dtype).randomise(-1, 1);
  run(plan_relu_max_pool(out, winners, x, {size, stride, padding}));
  run(plan_relu_max_pool_backward(pulled, winners, grad, {size, stride, padding}));

  Tensor expected(sizes, f64);
  for_each_index(pooled, [&](const Index& o) {
    double best = 0;
    Index winner;
    for_each_index(size, [&](const Index& tap) {
      const Index i{o[0], o[1], o[2] * stride[0] - padding[0] + tap[0],
                    o[3] * stride[1] - padding[1] + tap[1]};
      const bool inside = i[2] >= 0 && i[2] < sizes[2] && i[3] >= 0 && i[3] < sizes[3];
      if (inside && x.at(i) > best) best = x.at(winner = i);
    });
    expect(out.at(o) == best, "relu_max_pool");
    if (best > 0) expected.set(winner, expected.at(winner) + grad.at(o));
  });
  for_each_index(sizes, [&](const Index& i) {
    expect(pulled.at(i) == rounded(expected.at(i), dtype), "relu_max_pool_backward");
  });
}

// More than 2^32 elements, of which only the last rows are run.
void check_huge() {
  const Index sizes{1 << 20, 8, 32, 32}, last{sizes[0] - 1, 7, 31, 31};
  schedule.tail_only = true;
  on_every_backend("a huge batch", [&] {
    Tensor x = batch(sizes, bf16), out = batch(sizes, bf16);
    x.set(last, 0.5);
    run(plan_relu_backward(out, x, x, x, {"-"}));
    expect(out.at(last) == 1, "the last element");
  });
  schedule.tail_only = false;
}

}  // namespace

void check_all() {
  // Channels for each pack width; rows of several blocks; no images.
  const Index all_sizes[] = {{2, 3, 5, 7},   {2, 8, 4, 5},   {1, 16, 3, 4}, {1, 64, 3, 3},
                             {1, 1, 3, 300}, {1, 24, 3, 90}, {0, 8, 4, 4}};
  for (const Index& sizes : all_sizes) {
    for (const DType dtype : {f32, bf16, f16}) {
      std::ostringstream name;
      name << Shape(sizes) << ", dtype " << int(dtype);
      on_every_backend(name.str(), [&] {
        check_relu(sizes, dtype);
        check_pool(sizes, dtype, {2, 2}, {2, 2}, {0, 0});
        check_pool(sizes, dtype, {3, 3}, {2, 2}, {1, 1});
        check_pool(sizes, dtype, {2, 3}, {3, 1}, {1, 0});
      });
    }
  }
  check_huge();
}

}  // namespace sat::checks
