// A block takes a tile of one layer. It reads the tile in the weight's order and writes it in the
// result's, by way of shared memory, so both are coalesced even where the layout changes.
//
// The table of layers travels as the kernel's parameters. So nothing is copied to the device
// beforehand, and a CUDA graph holds the table itself.
#include "core/fold.h"
#include "cuda/launch.h"

namespace sat::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kTileElements = 4096;

// Parameters may take 32 KB since CUDA 12.1, and 4 KB before.
#if defined(CUDART_VERSION) && CUDART_VERSION < 12010
constexpr int kTableLayers = 24, kTableSteps = 96;
#else
constexpr int kTableLayers = 200, kTableSteps = 800;
#endif
static_assert(kTableSteps >= kMaxFoldSteps);

// Some channels, lines and columns of a layer.
struct Box {
  int channels, lines, columns;
};

// An odd distance between lines keeps a walk across them from meeting in one bank of memory.
SAT_HD int pitch(int columns) { return columns | 1; }

Box tile_of(const Fold& fold) {
  // Up to a warp of lines comes first, since those may be what is adjacent in the weight.
  const int room = kTileElements / clamp(fold.lines, 1, kWarp) - 1;
  const int columns = clamp(fold.columns, 1, room / kWarp * kWarp);
  const int lines = clamp(fold.lines, 1, kTileElements / pitch(columns));
  return {lesser(kTileElements / (lines * pitch(columns)), kMaxThreads), lines, columns};
}

// How many tiles lie along each axis. A layer without weights still has its biases to write.
SAT_HD Box tiles_in(const Fold& fold, Box tile) {
  const auto count = [](int size, int step) { return (greater(size, 1) + step - 1) / step; };
  return {count(fold.channels, tile.channels), count(fold.lines, tile.lines),
          count(fold.columns, tile.columns)};
}

struct FoldKernel {
  static constexpr int kPhases = 2;

  struct Entry {
    Fold fold;
    Box tile;
    int first_step;
    int64_t first_block;
  };
  struct State {
    int entry;
    Box corner, size;
  };
  struct Shared {
    float slopes[kMaxThreads], weights[kTileElements];
  };

  Entry entries[kTableLayers];
  FoldStep steps[kTableSteps];
  int entry_count, step_count;
  int64_t blocks;

  // Returns whether the table had room for the layer.
  bool add(const FoldPlan::Layer& layer) {
    if (entry_count == kTableLayers || step_count + layer.steps.size() > kTableSteps) return false;
    const Box tile = tile_of(layer.fold), tiles = tiles_in(layer.fold, tile);
    entries[entry_count++] = {layer.fold, tile, step_count, blocks};
    for (const FoldStep& step : layer.steps) steps[step_count++] = step;
    blocks += int64_t{tiles.channels} * tiles.lines * tiles.columns;
    return true;
  }

  SAT_HD void phase(int index, const Thread& t, State& state) const {
    if (index == 0) state = locate(t.block);
    Shared& shared = *static_cast<Shared*>(t.shared);
    index == 0 ? read(t, state, shared) : write(t, state, shared);
  }

 private:
  SAT_HD State locate(int64_t block) const {
    int entry = 0;
    for (int end = entry_count; end - entry > 1;) {
      const int middle = (entry + end) / 2;
      (entries[middle].first_block <= block ? entry : end) = middle;
    }
    const Fold& fold = entries[entry].fold;
    const Box tile = entries[entry].tile, tiles = tiles_in(fold, tile);
    const int64_t index = block - entries[entry].first_block;
    const int across = tiles.lines * tiles.columns, rest = static_cast<int>(index % across);
    const Box corner{static_cast<int>(index / across) * tile.channels,
                     rest / tiles.columns * tile.lines, rest % tiles.columns * tile.columns};
    return {entry,
            corner,
            {lesser(tile.channels, fold.channels - corner.channels),
             lesser(tile.lines, fold.lines - corner.lines),
             lesser(tile.columns, fold.columns - corner.columns)}};
  }

  // Calls f(channel, line, column, slot in shared memory) for this thread's elements of a tile.
  // Neighbouring threads get neighbouring columns, or else neighbouring lines.
  template <class F>
  SAT_HD static void walk(const Thread& t, Box size, bool along_lines, F f) {
    const unsigned inner = along_lines ? size.lines : size.columns;
    const unsigned area = size.lines * size.columns;
    SAT_UNROLL_4
    for (unsigned i = t.x; i < area * size.channels; i += kMaxThreads) {
      const int channel = i / area, slow = i % area / inner, fast = i % area % inner;
      const int line = along_lines ? fast : slow, column = along_lines ? slow : fast;
      f(channel, line, column, (channel * size.lines + line) * pitch(size.columns) + column);
    }
  }

  SAT_HD void read(const Thread& t, const State& state, Shared& shared) const {
    const Fold& fold = entries[state.entry].fold;
    const Box corner = state.corner;
    const bool along_lines = fold.line_strides[0] < fold.column_stride;
    walk(t, state.size, along_lines, [&](int channel, int line, int column, int slot) {
      const float* const from = fold.source(corner.channels + channel, corner.lines + line);
      shared.weights[slot] = from[(corner.columns + column) * fold.column_stride];
    });
    if (t.x >= state.size.channels) return;
    const int channel = corner.channels + t.x;
    const Affine map = fold.affine(steps + entries[state.entry].first_step, channel);
    shared.slopes[t.x] = map.slope;
    if (fold.bias && corner.lines == 0 && corner.columns == 0) {
      fold.with_results([&](auto*, auto* bias) { assign(bias[channel], map.offset); });
    }
  }

  SAT_HD void write(const Thread& t, const State& state, const Shared& shared) const {
    const Fold& fold = entries[state.entry].fold;
    const Box corner = state.corner;
    fold.with_results([&](auto* out, auto*) {
      walk(t, state.size, false, [&](int channel, int line, int column, int slot) {
        auto* const to = out + fold.target(corner.channels + channel, corner.lines + line);
        assign(to[corner.columns + column], shared.weights[slot] * shared.slopes[channel]);
      });
    });
  }
};

}  // namespace

void run(const FoldPlan& plan, void* stream) {
  for (auto layer = plan.layers.begin(); layer != plan.layers.end();) {
    FoldKernel kernel{};
    while (layer != plan.layers.end() && kernel.add(*layer)) ++layer;
    launch(kernel, {kernel.blocks, kMaxThreads, 1, sizeof(FoldKernel::Shared)}, stream);
  }
}

}  // namespace sat::cuda
