// Lends the heap ops' loops to other kernels, so that they are compiled only once.
#pragma once

#include <functional>

#include "core/heap.h"
#include "cpu/tile.h"

namespace sat::cpu {

// The longest tile that a worker takes, in any type.
constexpr int64_t kWorkerTile = 3072;

// Returns a function that does the plan for one tile of one heap, on the thread that calls it.
// That thread ends with finish_uncached_stores(). The plan must outlive the function.
std::function<void(Tile)> heap_worker(const HeapPlan& plan);

}  // namespace sat::cpu
