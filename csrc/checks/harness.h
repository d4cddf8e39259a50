// What the sanitizer checks share: the ways to run a plan, and tensors with no slack around them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "core/view.h"

namespace sat::checks {

using Index = std::vector<int64_t>;

void expect(bool condition, const char* what);

// Defined by each check program.
void check_all();

struct Schedule {
  bool on_cuda_grid = false;
  bool backwards = false;  // a missing barrier fails in one of the two orders of threads
  bool tail_only = false;  // for sizes that cannot be run in full

  int64_t first_of(int64_t count) const { return tail_only && count > 2 ? count - 2 : 0; }
};
inline Schedule schedule;

std::map<std::string, int>& launch_counts();

// Calls `check` once for each CPU instruction set and each order of CUDA threads.
void on_every_backend(const std::string& name, const std::function<void()>& check);

enum class Layout { contiguous, channels_last, unaligned, scrambled };

void for_each_index(const Index& sizes, const std::function<void(const Index&)>& f);

class Tensor {
 public:
  Tensor(double number) : number_(number) {}
  Tensor(Index sizes, DType dtype, Layout layout = Layout::contiguous);

  // With multiples of `step` in [low, high]. Sums of those are exact in any order.
  Tensor& randomise(double low, double high, double step = 1.0 / 64);

  // Dimensions of size 1 broadcast.
  double at(const Index& index) const;
  void set(const Index& index, double value);
  operator View() const;

 private:
  int64_t offset(const Index& index) const;

  double number_ = 0;
  Index sizes_, strides_;
  DType dtype_ = DType::f32;
  std::shared_ptr<void> storage_;
  void* data_ = nullptr;
};

}  // namespace sat::checks
