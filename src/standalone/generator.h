// An instance's place in a Philox stream. Threads may share it.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <utility>

namespace flyback {

class Generator {
 public:
  void seed(std::uint64_t seed) {
    const std::scoped_lock lock(mutex_);
    seed_ = seed;
    offset_ = 0;
  }

  // As ReserveRandom describes it.
  std::array<std::int64_t, 3> reserve(std::uint64_t increment) {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t start = std::exchange(offset_, offset_ + increment);
    return {static_cast<std::int64_t>(seed_), static_cast<std::int64_t>(start), -1};
  }

 private:
  std::mutex mutex_;
  std::uint64_t seed_ = 0;
  std::uint64_t offset_ = 0;
};

}  // namespace flyback
