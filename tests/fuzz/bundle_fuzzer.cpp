// Any bytes either open as a bundle that can be described, or give a BundleError.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "bundle/describe.h"
#include "sample.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

void mutate(std::string& bytes) {
  constexpr std::size_t kMostGrowth = 256;
  const std::size_t size = bytes.size();
  bytes.resize(size + kMostGrowth);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), size, bytes.size()));
}

}  // namespace

// Plain mutations stop at the checksums, so most are made in the description, and the file is then sealed again.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  std::string file(data, data + size);
  const unsigned way = seed % 8;
  if (way <= 1 || size <= 64) mutate(file);
  if (way == 1) file = flyback::sample::resealed(file, [](std::string&) {});
  if (way >= 2) file = flyback::sample::resealed(file, mutate);
  return file.copy(reinterpret_cast<char*>(data), most);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto is_printable = [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); };
  try {
    const flyback::BundleFile file(std::as_bytes(std::span(data, size)), "input");
    if (!std::ranges::all_of(describe(file), is_printable)) std::abort();
    file.verify_weights();
  } catch (const flyback::BundleError& error) {
    if (!std::ranges::all_of(std::string_view(error.what()), is_printable)) std::abort();
  }
  return 0;
}
