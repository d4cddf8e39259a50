#include "checks/harness.h"

#include <sys/mman.h>

#include <algorithm>
#include <iostream>
#include <numeric>

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace sat::cpu {

int thread_count() { return 3; }

// The threads' shares, one after another.
void parallel_for(int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t share = ceil_div(count, thread_count());
  for (int64_t begin = checks::schedule.first_of(count); begin < count; begin += share) {
    body(begin, lesser(begin + share, count));
  }
}

}  // namespace sat::cpu

namespace sat::checks {
namespace {

std::string running;
int cases = 0;
std::mt19937 random_bits;

template <class F>
auto with_items(DType dtype, void* data, F f) {
  return is_float(dtype) ? with_floats(dtype, data, f) : with_integers(dtype, data, f);
}

// A huge tensor gets address space only; the pages that a check touches appear as zeros.
std::shared_ptr<void> allocate(size_t bytes) {
  if (bytes < size_t{1} << 30) return {std::calloc(bytes, 1), std::free};
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(data != MAP_FAILED, "mmap");
  return {data, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

void expect(bool condition, const char* what) {
  if (condition) return;
  std::cerr << "wrong: " << what << "\n   in: " << running << '\n';
  std::exit(1);
}

std::map<std::string, int>& launch_counts() {
  static std::map<std::string, int> counts;
  return counts;
}

void on_every_backend(const std::string& name, const std::function<void()>& check) {
  ++cases;
  schedule.on_cuda_grid = false;
  for (int isa = 0; isa <= static_cast<int>(cpu::best_isa()); ++isa) {
    cpu::isa = static_cast<cpu::Isa>(isa);
    running = name + ", CPU instruction set " + std::to_string(isa);
    check();
  }
  schedule.on_cuda_grid = true;
  for (const bool backwards : {false, true}) {
    schedule.backwards = backwards;
    running = name + (backwards ? ", CUDA grid backwards" : ", CUDA grid");
    check();
  }
}

void for_each_index(const Index& sizes, const std::function<void(const Index&)>& f) {
  if (std::ranges::count(sizes, 0)) return;
  Index index(sizes.size());
  for (int d = 0; d >= 0;) {
    f(index);
    for (d = static_cast<int>(sizes.size()) - 1; d >= 0 && ++index[d] == sizes[d]; --d)
      index[d] = 0;
  }
}

Tensor::Tensor(Index sizes, DType dtype, Layout layout)
    : sizes_(sizes), strides_(sizes.size()), dtype_(dtype) {
  Index order(sizes.size());  // innermost first
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == Layout::channels_last && sizes.size() > 2) {
    std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  }
  if (layout == Layout::scrambled) std::ranges::shuffle(order, random_bits);
  int64_t stride = 1, last = 0;
  for (const int64_t d : order) {
    strides_[d] = stride += layout == Layout::scrambled ? random_bits() % 2 : 0;
    last += stride * greater<int64_t>(sizes[d] - 1, 0);
    stride *= greater<int64_t>(sizes[d], 1);
  }
  const size_t item = with_items(dtype, nullptr, [](auto* items) { return sizeof(*items); });
  const size_t skipped = layout == Layout::unaligned ? item : 0;
  storage_ = allocate(skipped + (last + 1) * item);
  data_ = static_cast<char*>(storage_.get()) + skipped;
}

Tensor& Tensor::randomise(double low, double high, double step) {
  const auto choices = static_cast<unsigned>((high - low) / step) + 1;
  for_each_index(sizes_, [&](const Index& i) { set(i, low + random_bits() % choices * step); });
  return *this;
}

int64_t Tensor::offset(const Index& index) const {
  int64_t total = 0;
  for (size_t d = 0; d < sizes_.size(); ++d) total += sizes_[d] > 1 ? index[d] * strides_[d] : 0;
  return total;
}

double Tensor::at(const Index& index) const {
  if (!data_) return number_;
  return with_items(dtype_, data_, [&](auto* x) { return convert<double>(x[offset(index)]); });
}

void Tensor::set(const Index& index, double value) {
  with_items(dtype_, data_, [&](auto* x) { assign(x[offset(index)], value); });
}

Tensor::operator View() const {
  return {"tensor", number_, data_ != nullptr, data_, dtype_, -1, sizes_, strides_};
}

}  // namespace sat::checks

int main() {
  using namespace sat::checks;
  check_all();
  for (const auto& [kernel, count] : launch_counts()) {
    running = kernel;
    expect(count > 0, "no case reaches this CUDA kernel");
  }
  std::cout << cases << " cases, through all " << launch_counts().size() << " CUDA kernels\n";
}
