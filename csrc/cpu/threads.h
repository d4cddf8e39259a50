// The thread pool. The op library lends PyTorch's; the sanitizer checks bring their own.
#pragma once

#include <cstdint>
#include <functional>

namespace sat::cpu {

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t kGrain = 32768;

int thread_count();

// Calls body(begin, end) on disjoint ranges that cover [0, count). The body must not throw.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace sat::cpu
