// The fold op on every backend, against loops over indices that share no code with it.
#include "core/fold.h"

#include <array>

#include "checks/harness.h"

namespace sat::checks {
namespace {

using enum DType;

struct Step {
  FoldOp op;
  Tensor values;
  double number;
};
using Steps = std::vector<Step>;

struct Layer {
  Index sizes;
  DType dtype;
  Tensor out, bias, weight;
  Steps steps, shortcut;
};

void run(const std::vector<Layer>& layers) {
  std::vector<View> outs, biases, weights, operands;
  Index counts, ops;
  std::vector<double> numbers;
  for (const Layer& layer : layers) {
    outs.push_back(layer.out), biases.push_back(layer.bias), weights.push_back(layer.weight);
    for (const Steps* steps : {&layer.steps, &layer.shortcut}) {
      counts.push_back(steps->size());
      for (const Step& step : *steps) {
        ops.push_back(int(step.op)), operands.push_back(step.values);
        numbers.push_back(step.number);
      }
    }
  }
  const FoldPlan plan = plan_fold(outs, biases, weights, counts, ops, operands, numbers);
  schedule.on_cuda_grid ? cuda::run(plan, nullptr) : cpu::run(plan);
}

// Every op and every kind of operand. The divisors are powers of two, so the arithmetic is exact.
Steps random_steps(int64_t channels) {
  const auto values = [](int64_t size) {
    return Tensor({size}, f32, Layout::scrambled).randomise(-2, 2, 0.25);
  };
  using enum FoldOp;
  return {{sub, values(channels), 0},
          {div_sqrt, Tensor({channels}, f32).randomise(0, 3, 3), 1},
          {mul, values(channels), 0.5},
          {add, values(1), 0},
          {div, values(0), -4}};
}

double through(const Steps& steps, int64_t channel, double x) {
  for (const auto& [op, values, number] : steps) {
    const double y = number + (View(values).empty() ? 0 : values.at({channel}));
    const double results[] = {x + y, x - y, x * y, x / y, x / std::sqrt(y)};
    x = results[int(op)];
  }
  return x;
}

// `chains` is 0 for a cast, 1 for a layer with steps, and 2 for one with a shortcut as well.
Layer random_layer(const Index& sizes, DType dtype, Layout from, Layout to, int chains) {
  return {sizes,
          dtype,
          Tensor(sizes, dtype, to).randomise(5, 6),
          Tensor({chains ? sizes[0] : 0}, dtype).randomise(5, 6),
          Tensor(sizes, f32, from).randomise(-1, 1),
          chains > 0 ? random_steps(sizes[0]) : Steps{},
          chains > 1 ? random_steps(sizes[0]) : Steps{}};
}

void check(const std::vector<Layer>& layers) {
  run(layers);
  for (const Layer& layer : layers) {
    std::vector<double> slopes;
    for (int64_t c = 0; c < layer.sizes[0]; ++c) {
      const double offset = through(layer.steps, c, 0);
      slopes.push_back(through(layer.steps, c, 1) - offset);
      const double bias = rounded(offset + through(layer.shortcut, c, 0), layer.dtype);
      expect(layer.steps.empty() || layer.bias.at({c}) == bias, "the bias");
    }
    for_each_index(layer.sizes, [&](const Index& i) {
      const double weight = rounded(layer.weight.at(i) * slopes[i[0]], layer.dtype);
      expect(layer.out.at(i) == weight, "the weight");
    });
  }
}

// More than 2^32 weights, of which only the last are run.
void check_huge() {
  const Index sizes{1 << 22, 128, 3, 3}, last{sizes[0] - 1, 127, 2, 2};
  schedule.tail_only = true;
  on_every_backend("a huge weight", [&] {
    std::vector<Layer> layers{
        {sizes, bf16, {sizes, bf16, Layout::channels_last}, {{0}, bf16}, {sizes, f32}, {}, {}}};
    layers[0].weight.set(last, 0.5);
    run(layers);
    expect(layers[0].out.at(last) == 0.5, "the last element");
  });
  schedule.tail_only = false;
}

}  // namespace

void check_all() {
  using enum Layout;
  // Several tiles along each axis, every rank, and nothing to do.
  const Index all_sizes[] = {{300},        {2, 4200},       {2, 460, 3, 3}, {1, 100, 7, 7},
                             {9, 3, 7, 7}, {70, 1, 3, 3},   {3, 5, 1, 1},   {4, 3, 5},
                             {0, 3, 1, 1}, {2, 3, 2, 4, 5}, {3, 0, 3, 3}};
  int turn = 0;
  for (const Layout from : {contiguous, channels_last, unaligned, scrambled}) {
    for (const Layout to : {contiguous, channels_last}) {
      on_every_backend("layouts " + std::to_string(int(from)) + std::to_string(int(to)), [&] {
        std::vector<Layer> layers;
        for (const Index& sizes : all_sizes) {
          const DType dtype = std::array{f32, bf16, f16}[++turn % 3];
          layers.push_back(random_layer(sizes, dtype, from, to, turn / 3 % 3));
        }
        check(layers);
      });
    }
  }
  for (const int chains : {0, 2}) {
    on_every_backend("more layers, or more steps, than one launch holds", [&] {
      std::vector<Layer> layers;
      for (int i = 0; i < 220; ++i) {
        layers.push_back(random_layer({1 + i % 3, 2}, bf16, contiguous, contiguous, chains));
      }
      check(layers);
    });
  }
  on_every_backend("no layers", [] { check({}); });
  check_huge();
}

}  // namespace sat::checks
