// Any bytes either read as tensors that lie inside them, or give an InputError.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "bundle/safetensors.h"

namespace {

void check(flyback::Bytes file) {
  try {
    for (const flyback::NamedTensor& tensor : flyback::read_safetensors(file, "input")) {
      std::size_t bytes = bytes_of(tensor.dtype);
      for (const std::int64_t size : tensor.sizes) bytes *= size;
      const auto start = static_cast<std::size_t>(tensor.elements.data() - file.data());
      if (bytes != tensor.elements.size() || start > file.size() || bytes > file.size() - start) std::abort();
    }
  } catch (const flyback::InputError&) {
    return;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const flyback::Bytes file = std::as_bytes(std::span(data, size));
  check(file);

  // Again with the header's length set to reach the last brace, so that a mutation may lengthen the header.
  const std::size_t brace = std::string_view(reinterpret_cast<const char*>(data), size).rfind('}');
  if (brace == std::string_view::npos || brace < 8) return 0;
  std::vector<std::byte> mended(file.begin(), file.end());
  const std::uint64_t length = brace + 1 - 8;
  std::memcpy(mended.data(), &length, sizeof length);
  check(mended);
  return 0;
}
