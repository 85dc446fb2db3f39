#include "standalone/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace flyback {
namespace {

constexpr std::size_t kMostBytes = std::size_t{1} << 56;  // past any address space, and safe to round up
constexpr std::size_t kGpuPageBytes = 2 << 20;
constexpr std::size_t kLeastCpuSegmentBytes = 256 << 20;  // only the pages that get touched take up memory

[[noreturn]] void throw_out_of_memory(Device device, std::size_t bytes) {
  throw OutOfMemoryError(concat("out of memory: cannot allocate ", bytes, " bytes on ", device));
}

}  // namespace

Pages::Pages(const std::shared_ptr<Gpu>& gpu, std::size_t bytes) {
  if (bytes == 0) return;
  void* data = nullptr;
  if (gpu) {
    const ContextScope context(*gpu);
    const SetUpScope set_up(gpu->driver());
    const CudaDriver::Result result = gpu->driver().allocate(&data, bytes);
    if (result == CudaDriver::kOutOfMemory) throw_out_of_memory(Device::Cuda, bytes);
    gpu->driver().check(result, "allocate GPU memory");
  } else {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw_out_of_memory(Device::Cpu, bytes);
    madvise(data, bytes, MADV_HUGEPAGE);  // only a hint
  }
  data_ = {static_cast<std::byte*>(data), Free{gpu, bytes}};
}

void Pages::Free::operator()(std::byte* data) const noexcept {
  if (!gpu) {
    munmap(data, bytes);
    return;
  }
  try {
    const ContextScope context(*gpu);
    gpu->wait_for_all_work();
    gpu->driver().free(data);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and the memory went with it
  }
}

MemoryPool::MemoryPool(std::shared_ptr<Gpu> gpu)
    : gpu_(std::move(gpu)), alignment_(gpu_ ? kGpuAlignment : kCpuAlignment) {}

flyback_allocator MemoryPool::allocator() {
  return {this,
          [](void* pool, std::size_t bytes, void* stream) -> void* {
            return static_cast<MemoryPool*>(pool)->allocate(bytes, stream);
          },
          [](void* pool, void* data, std::size_t bytes, void*) {
            static_cast<MemoryPool*>(pool)->release(static_cast<std::byte*>(data), bytes);
          }};
}

Pages MemoryPool::take_pages(std::size_t bytes) {
  try {
    return {gpu_, bytes};
  } catch (const OutOfMemoryError&) {
    trim();
    return {gpu_, bytes};
  }
}

void MemoryPool::trim() {
  const std::scoped_lock lock(mutex_);
  drop_idle_segments();
}

void MemoryPool::drop_idle_segments() {
  std::erase_if(segments_, [](const Segment& segment) { return segment.blocks == 0; });
}

std::byte* MemoryPool::allocate(std::size_t bytes, void* stream) {
  bytes = round_up(bytes, alignment_);
  const void* identity = gpu_ ? identity_of_stream(stream) : nullptr;
  const std::scoped_lock lock(mutex_);
  for (Segment& segment : segments_) {
    if (segment.stream != identity) continue;
    if (std::byte* data = segment.take(bytes)) return data;
  }
  return grow(bytes, identity).take(bytes);
}

void MemoryPool::release(std::byte* data, std::size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  for (Segment& segment : segments_) {
    const std::size_t begin =
        reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(segment.pages.data());
    if (begin < segment.bytes) return segment.put_back({begin, begin + round_up(bytes, alignment_)});
  }
}

// The stream's idle segments have just proved too small, and go. That bounds the pool while sizes keep growing, and
// a steady loop settles, since a segment only ever gives way to a larger one.
MemoryPool::Segment& MemoryPool::grow(std::size_t bytes, const void* stream) {
  std::erase_if(segments_, [&](const Segment& segment) { return segment.blocks == 0 && segment.stream == stream; });
  const auto add = [&](std::size_t size) -> Segment& {
    return segments_.emplace_back(Segment{Pages(gpu_, size), size, stream, {{0, size}}});
  };
  try {
    // Up to a quarter more leaves room for the next size.
    return add(round_up(bytes, std::max(std::bit_floor(bytes) / 4, gpu_ ? kGpuPageBytes : kLeastCpuSegmentBytes)));
  } catch (const OutOfMemoryError&) {
    drop_idle_segments();
    return add(bytes);
  }
}

std::byte* MemoryPool::Segment::take(std::size_t wanted) {
  // Each block may split a gap when it comes back, which must not throw.
  if (gaps.capacity() < blocks + 2) gaps.reserve(2 * blocks + 2);
  const auto gap = std::ranges::find_if(gaps, [&](const Gap& each) { return each.end - each.begin >= wanted; });
  if (gap == gaps.end()) return nullptr;
  std::byte* data = pages.data() + gap->begin;
  gap->begin += wanted;
  if (gap->begin == gap->end) gaps.erase(gap);
  ++blocks;
  return data;
}

void MemoryPool::Segment::put_back(Gap gap) noexcept {
  --blocks;
  const auto next = std::ranges::lower_bound(gaps, gap.end, {}, &Gap::begin);
  const bool joins_next = next != gaps.end() && next->begin == gap.end;
  if (next != gaps.begin() && next[-1].end == gap.begin) {
    next[-1].end = joins_next ? next->end : gap.end;
    if (joins_next) gaps.erase(next);
  } else if (joins_next) {
    next->begin = gap.begin;
  } else {
    gaps.insert(next, gap);
  }
}

Memory::Memory(const flyback_allocator& allocator, Device device, std::size_t bytes, void* stream) {
  if (bytes == 0) return;
  void* data = bytes <= kMostBytes ? allocator.allocate(allocator.context, bytes, stream) : nullptr;
  if (data == nullptr) throw_out_of_memory(device, bytes);
  data_ = {static_cast<std::byte*>(data), Release{allocator, bytes, stream}};
  const std::size_t alignment = device == Device::Cuda ? kGpuAlignment : kCpuAlignment;
  if (const std::size_t excess = reinterpret_cast<std::uintptr_t>(data) & (alignment - 1); excess != 0) {
    throw InputError(concat("the allocator: expected memory aligned to ", alignment, " bytes, but got an address ",
                            excess, " bytes past that"));
  }
}

}  // namespace flyback
