#include "bindings/bernoulli.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "bindings/torch_host.h"
#include "bindings/torch_random.h"
#include "plan/float_bits.h"

namespace flyback {
namespace {

constexpr int kBlock = Twister::kBlock;
constexpr int kMiddleWord = 397;
constexpr int kBlocksAtOnce = 8;

constexpr int kLanes = 8;
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

// Vectors pass by reference, since the ABI for passing them by value differs with the instruction set.
[[gnu::always_inline]] inline void read(Words& words, const std::uint32_t* from) {
  std::memcpy(&words, from, sizeof(words));
}

[[gnu::always_inline]] inline void read_tempered(Words& words, const std::uint32_t* from) {
  read(words, from);
  words ^= words >> 11;
  words ^= (words << 7) & 0x9d2c5680;
  words ^= (words << 15) & 0xefc60000;
  words ^= words >> 18;
}

// Appends `count` words to the block that `stream` starts with.
[[gnu::always_inline]] inline void extend(std::uint32_t* stream, int count) {
  for (int at = 0; at < count; at += kLanes) {
    Words first;
    Words second;
    Words next;
    read(first, stream + at);
    read(second, stream + at + 1);
    read(next, stream + at + kMiddleWord);
    next ^= (((first & 0x80000000) | (second & 0x7fffffff)) >> 1) ^ (-(second & 1) & 0x9908b0df);
    std::memcpy(stream + at + kBlock, &next, sizeof(next));
  }
}

// An element takes two words, the high one first, and is `one` if their low 53 bits are below `threshold`.
template <class Element>
[[gnu::always_inline]] inline void fill(Twister& state, Element* out, std::int64_t count, Element one,
                                        std::uint64_t threshold) {
  // NOLINTNEXTLINE(modernize-use-using): g++ drops the attribute from an alias of a dependent type
  typedef Element Elements __attribute__((vector_size(sizeof(Element) * kLanes)));
  const auto threshold_high = static_cast<std::uint32_t>(threshold >> 32);
  const auto threshold_low = static_cast<std::uint32_t>(threshold);
  std::array<std::uint32_t, (kBlocksAtOnce + 1) * kBlock + 2 * kLanes> stream{};
  std::ranges::copy(state.block, stream.begin());
  int used = kBlock + 1 - state.left;
  while (count > 0) {
    const int run = static_cast<int>(std::min<std::int64_t>(count, kBlocksAtOnce * kBlock / 2));
    const int added = (used + 2 * run - 1) / kBlock * kBlock;
    extend(stream.data(), added);
    for (int at = 0; at < run; at += kLanes) {
      Words a;
      Words b;
      read_tempered(a, &stream[used + 2 * at]);
      read_tempered(b, &stream[used + 2 * at + kLanes]);
      const Words high = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14) & 0x1fffff;
      const Words low = __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15);
      const auto is_one = (high < threshold_high) | ((high == threshold_high) & (low < threshold_low));
      const Elements elements = __builtin_convertvector(is_one, Elements) & one;
      if (run - at >= kLanes) {
        std::memcpy(out + at, &elements, sizeof(elements));
      } else {
        std::memcpy(out + at, &elements, (run - at) * sizeof(Element));
      }
    }
    std::memmove(stream.data(), &stream[added], kBlock * sizeof(stream[0]));
    used += 2 * run - added;
    out += run;
    count -= run;
  }
  std::copy_n(stream.begin(), kBlock, state.block.begin());
  state.next = used;
  state.left = kBlock + 1 - used;
}

[[gnu::always_inline]] inline void fill(Twister& state, const TensorInfo& out, double probability) {
  const auto threshold = static_cast<std::uint64_t>(std::ceil(std::ldexp(probability, 53)));
  const std::uint64_t one = argument_bits(1, out.dtype);
  switch (bytes_of(out.dtype)) {
    case 2: return fill<std::uint16_t>(state, reinterpret_cast<std::uint16_t*>(out.data), out.sizes[0], one, threshold);
    case 4: return fill<std::uint32_t>(state, reinterpret_cast<std::uint32_t*>(out.data), out.sizes[0], one, threshold);
    default: return fill(state, reinterpret_cast<std::uint64_t*>(out.data), out.sizes[0], one, threshold);
  }
}

#ifdef __x86_64__
[[gnu::target("avx2")]]
#endif
void fill_widely(Twister& state, const TensorInfo& out, double probability) {
  fill(state, out, probability);
}

bool read_vector(TorchHost& host, nb::handle tensor, TensorInfo& vector) {
  return host.read_tensor(reinterpret_cast<HostValue>(tensor.ptr()), vector) && vector.device == Device::Cpu &&
         vector.data != nullptr && vector.sizes.size() == 1 && vector.strides[0] == 1;
}

// False, with nothing changed, if the tensor or the generator is not as expected.
bool draw_bernoulli(nb::handle out, double probability, nb::handle generator) {
  TorchHost host(TorchHost::ForKernel{});
  TensorInfo elements;
  const bool is_probability = probability >= 0 && probability <= 1;
  if (!is_probability || !read_vector(host, out, elements) || !is_float(elements.dtype)) return false;
  return draw_from_cpu_generator(generator, [&](Twister& state) {
    const bool is_in_step = state.left == 1 || std::int64_t{state.next} + state.left == kBlock + 1;
    if (state.left < 1 || state.left > kBlock || !is_in_step) return false;
    host.expect_long_work();
    if (host_isa() == CpuIsa::Portable) {
      fill(state, elements, probability);
    } else {
      fill_widely(state, elements, probability);
    }
    return true;
  });
}

}  // namespace

void bind_bernoulli(nb::module_& module) { module.def("draw_bernoulli", draw_bernoulli); }

}  // namespace flyback
