// The sizes and addresses of one run, and the kernels' arguments that are made of them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "plan/float_bits.h"
#include "runtime/host.h"
#include "runtime/prepared_plan.h"
#include "runtime/size_table.h"

namespace flyback {

static_assert(std::endian::native == std::endian::little, "a narrow argument is read from the start of its word");

struct HeldBuffer {
  HostValue owner = nullptr;  // null for a part of an arena
  std::byte* data = nullptr;  // it stays after the memory has passed to another buffer
  bool needs_view = false;    // `owner` has the layout of a buffer that had the memory before
};

struct RunValues {
  explicit RunValues(const PreparedPlan& program)
      : sizes(program.sizes),
        buffers(program.plan->buffers.size()),
        words(program.most_arguments),
        arguments(program.most_arguments) {}

  [[nodiscard]] std::byte* element(int buffer, std::int64_t offset, DType dtype) const {
    return reinterpret_cast<std::byte*>(address(buffer, offset, dtype));
  }
  [[nodiscard]] std::uintptr_t address(int buffer, std::int64_t offset, DType dtype) const {
    return reinterpret_cast<std::uintptr_t>(buffers[buffer].data) + offset * bytes_of(dtype);
  }
  // The bits of an element on the CPU.
  [[nodiscard]] std::uint64_t scalar(int buffer, std::int64_t offset, DType dtype) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, element(buffer, offset, dtype), bytes_of(dtype));
    return bits;
  }

  // Fills `words` and returns `arguments`. A tensor map's word is its base.
  void** pack(std::span<const PassedArgument> passed, Host& host) {
    using Kind = Parameter::Kind;
    for (std::size_t index = 0; index < passed.size(); ++index) {
      const auto [kind, dtype, buffer, value] = passed[index];
      std::uint64_t& word = words[index];
      arguments[index] = &word;
      if (kind == Kind::Size) {
        word = sizes[value];
      } else if (kind == Kind::Pointer || kind == Kind::Map) {
        word = address(buffer, sizes[value], dtype);
      } else if (kind == Kind::Faults) {
        word = reinterpret_cast<std::uintptr_t>(host.fault_word());
      } else if (kind == Kind::Real) {
        word = argument_bits(std::bit_cast<double>(sizes[value]), dtype);
      } else {
        word = scalar(buffer, sizes[value], dtype);
      }
    }
    return arguments.data();
  }

  SizeValues sizes;
  std::vector<HeldBuffer> buffers;
  std::vector<std::uint64_t> words;  // one launch's arguments
  std::vector<void*> arguments;      // the address of each word, or of a map
};

}  // namespace flyback
