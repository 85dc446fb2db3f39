// Memory on the CPU or a GPU: straight from the system, from a pool, or from the caller's allocator.
#pragma once

#include <flyback/flyback.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/cuda/gpu.h"
#include "support/error.h"

namespace flyback {

struct OutOfMemoryError : Error {
  using Error::Error;
};

inline constexpr std::size_t kCpuAlignment = 64;
inline constexpr std::size_t kGpuAlignment = 256;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Pages from the system, or from the driver if there is a GPU. Giving a GPU's back waits for all of its work.
class Pages {
 public:
  Pages() = default;
  Pages(const std::shared_ptr<Gpu>& gpu, std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    std::shared_ptr<Gpu> gpu;
    std::size_t bytes;
    void operator()(std::byte* data) const noexcept;
  };
  std::unique_ptr<std::byte, Free> data_;
};

// Hands out parts of a few large segments, each of which serves one stream. Freed neighbours merge and the first gap
// that fits is taken, so the memory in use stays near a run's peak. Any number of threads may use it at once.
class MemoryPool {
 public:
  explicit MemoryPool(std::shared_ptr<Gpu> gpu);  // null for the CPU

  // Its `allocate` throws an OutOfMemoryError.
  [[nodiscard]] flyback_allocator allocator();

  // Memory that is not the pool's, though the pool makes room for it if it must.
  [[nodiscard]] Pages take_pages(std::size_t bytes);

  // Gives back the segments that nothing uses.
  void trim();

 private:
  struct Gap {
    std::size_t begin;
    std::size_t end;
  };

  struct Segment {
    Pages pages;
    std::size_t bytes;
    const void* stream;
    std::vector<Gap> gaps;  // in order, and never touching
    std::size_t blocks = 0;

    std::byte* take(std::size_t wanted);  // null if no gap fits
    void put_back(Gap gap) noexcept;
  };

  std::byte* allocate(std::size_t bytes, void* stream);
  void release(std::byte* data, std::size_t bytes) noexcept;
  Segment& grow(std::size_t bytes, const void* stream);
  void drop_idle_segments();

  std::shared_ptr<Gpu> gpu_;
  std::size_t alignment_;
  std::mutex mutex_;
  std::vector<Segment> segments_;
};

// One allocation, which goes back to its allocator.
class Memory {
 public:
  Memory() = default;
  Memory(const flyback_allocator& allocator, Device device, std::size_t bytes, void* stream);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  void reset() { data_.reset(); }

 private:
  struct Release {
    flyback_allocator allocator;
    std::size_t bytes;
    void* stream;
    void operator()(std::byte* data) const noexcept { allocator.release(allocator.context, data, bytes, stream); }
  };
  std::unique_ptr<std::byte, Release> data_;
};

}  // namespace flyback
