// Parallel loops for compile-time work. No thread outlives a call, so the process stays safe to fork.
#pragma once

#include <cstddef>
#include <functional>

namespace flyback {

// The processors that this process may use, by its affinity mask and its container's quota.
std::size_t usable_processors();

// Calls `work` for each index below `count`, on up to `threads` threads, the caller's among them. After an exception
// no more calls start, and that of the lowest index is rethrown.
void parallel_for(std::size_t count, std::size_t threads, const std::function<void(std::size_t)>& work);

}  // namespace flyback
