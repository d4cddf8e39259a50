#include "core/view.h"

#include <algorithm>
#include <string>

namespace sat {
namespace {

int64_t item_size(const View& view) {
  auto size = [](auto* item) { return int64_t{sizeof(*item)}; };
  return is_float(view.dtype) ? with_floats(view.dtype, nullptr, size)
                              : with_integers(view.dtype, nullptr, size);
}

struct Bytes {
  intptr_t begin, end;
};

Bytes extent(const View& view) {
  int64_t last = 0;
  for (int d = 0; d < view.rank(); ++d) last += (view.sizes[d] - 1) * view.strides[d];
  const auto begin = reinterpret_cast<intptr_t>(view.data);
  return {begin, begin + (last + 1) * item_size(view)};
}

// Whether every element has an address of its own: each stride must step over all that the
// smaller ones reach. `twin` adds a second copy of the view, that many elements further on.
bool is_injective(const View& view, int64_t twin = 0) {
  for (int d = 0; d < view.rank(); ++d) {
    if (view.sizes[d] == 1) continue;
    int64_t reach = twin <= view.strides[d] ? twin : 0;
    for (int e = 0; e < view.rank(); ++e) {
      if (e != d && view.strides[e] <= view.strides[d]) {
        reach += (view.sizes[e] - 1) * view.strides[e];
      }
    }
    if (reach >= view.strides[d]) return false;
  }
  int64_t reach = 0;
  for (int d = 0; d < view.rank(); ++d) {
    if (view.strides[d] <= twin) reach += (view.sizes[d] - 1) * view.strides[d];
  }
  return twin == 0 || reach < twin;
}

bool may_overlap(const View& a, const View& b) {
  const Bytes first = extent(a), second = extent(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  // Slices such as t[:, :3] and t[:, 3:] interleave without touching.
  const int64_t gap = std::abs(first.begin - second.begin);
  const bool twins = gap > 0 && a.dtype == b.dtype && gap % item_size(a) == 0 &&
                     std::ranges::equal(a.sizes, b.sizes) &&
                     std::ranges::equal(a.strides, b.strides);
  return !(twins && is_injective(a, gap / item_size(a)));
}

std::string device_name(const View& view) {
  return view.device < 0 ? "cpu" : "cuda:" + std::to_string(view.device);
}

}  // namespace

bool View::empty() const { return std::ranges::find(sizes, 0) != sizes.end(); }

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  for (size_t d = 0; d < shape.size(); ++d) stream << (d ? ", " : "") << shape[d];
  return stream << ']';
}

void require_floats(Views views) {
  for (const View* view : views) {
    require(is_float(view->dtype), view->name, " must be float16, bfloat16, float32 or float64");
    require(!std::isnan(view->number), view->name, " is NaN");
  }
}

void require_same_shape(const View& view, const View& like) {
  require(std::ranges::equal(view.sizes, like.sizes), view.name, " has shape ", view.sizes,
          " but must have the shape of ", like.name, ", ", like.sizes);
}

void require_broadcasts(const View& view, const View& like) {
  const auto fits = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  require(view.rank() == 0 || std::ranges::equal(view.sizes, like.sizes, fits), view.name,
          " has shape ", view.sizes, " but must be 0-d, or have the rank of ", like.name,
          " and broadcast to ", like.sizes);
}

void require_writable(Views outputs, Views inputs) {
  for (const View* output : outputs) {
    if (!output->is_tensor) continue;
    require(output->empty() || is_injective(*output), output->name,
            " is written but overlaps itself, as an expanded tensor does");
    for (const Views& others : {outputs, inputs}) {
      for (const View* other : others) {
        if (other == output || !other->is_tensor) continue;
        if (other->device != output->device) {
          require(false, other->name, " is on ", device_name(*other), " but ", output->name,
                  " is on ", device_name(*output));
        }
        require(output->empty() || other->empty() || !may_overlap(*output, *other), output->name,
                " is written but overlaps ", other->name);
      }
    }
  }
}

}  // namespace sat
