// PyTorch's default generator for a GPU. Both functions need the GIL.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace flyback {

// Why kernels cannot draw as this PyTorch does; empty if they can.
std::string random_obstacle(int cuda_device);

// As ReserveRandom describes it, for the current stream.
std::array<std::int64_t, 3> reserve_random(int cuda_device, std::int64_t increment);

}  // namespace flyback
