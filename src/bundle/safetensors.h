// The safetensors format: an 8-byte length, a JSON header of that length, and then the tensors' elements.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "bundle/file.h"
#include "plan/dtype.h"

namespace flyback {

struct NamedTensor {
  std::string name;
  DType dtype = DType::Float32;
  std::vector<std::int64_t> sizes;
  Bytes elements;  // contiguous, but perhaps not aligned
};

// The tensors in the order of their elements, which stay in `file`. Anything amiss is an InputError that names `name`.
std::vector<NamedTensor> read_safetensors(Bytes file, const std::string& name);

// On any failure, whatever was at `path` is left as it was.
void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors);

}  // namespace flyback
