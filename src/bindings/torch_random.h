// PyTorch's generators. Each function needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>

namespace flyback {

// Why kernels cannot draw as this PyTorch does; empty if they can.
std::string random_obstacle(int cuda_device);

// As ReserveRandom describes it, for the GPU's default generator and the current stream.
std::array<std::int64_t, 3> reserve_random(int cuda_device, std::int64_t increment);

// An at::mt19937, which makes its words in blocks.
struct Twister {
  static constexpr int kBlock = 624;

  std::uint64_t seed;
  std::int32_t left;  // one more than the words of the block that are unused
  bool is_seeded;
  std::uint32_t next;
  std::array<std::uint32_t, kBlock> block;
};

// Calls `draw` under the generator's lock, as PyTorch's own ops draw, and returns its result. It may let go of the GIL,
// but must not take it again. False at once if this is no CPU generator that can be reached.
bool draw_from_cpu_generator(nanobind::handle generator, const std::function<bool(Twister&)>& draw);

}  // namespace flyback
