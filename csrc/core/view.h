// An op's argument as the caller gave it, and the checks that run before anything is written.
#pragma once

#include <initializer_list>
#include <ostream>
#include <span>
#include <sstream>
#include <stdexcept>

#include "core/scalar.h"

namespace sat {

using Shape = std::span<const int64_t>;

// A borrowed tensor. Without one, it stands for `number` at every element.
struct View {
  const char* name;
  double number = 0;
  bool is_tensor = false;
  void* data = nullptr;
  DType dtype = DType::f32;
  int device = -1;  // a CUDA device's index, or -1 for the CPU
  Shape sizes = {}, strides = {};

  int rank() const { return static_cast<int>(sizes.size()); }
  bool empty() const;
};

using Views = std::initializer_list<const View*>;

std::ostream& operator<<(std::ostream& stream, Shape shape);

// Reaches Python as a ValueError.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

void require_floats(Views views);
void require_same_shape(const View& view, const View& like);
// A number, a 0-d tensor, or a tensor of like's rank that broadcasts to it.
void require_broadcasts(const View& view, const View& like);
// Everything is on one device, and no output shares memory with itself or with another argument.
void require_writable(Views outputs, Views inputs);

}  // namespace sat
