// Reads and checks a group of values that enter a plan: its inputs, or one host call's results.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/host.h"
#include "runtime/size_table.h"

namespace flyback {

// What the rest of a plan asks of a buffer.
struct BufferDemands {
  bool accessed = false;      // by a kernel or a matrix product, not just handed on
  bool only_returned = true;  // and whole, so that nothing relies on its strides
  bool aligned = false;
  bool written = false;  // perhaps by a host call
  bool written_by_kernel = false;
};

// What one value was found to be.
struct Reading {
  TensorInfo tensor;
  std::int64_t integer = 0;
  bool needs_copy = false;  // it has other strides, or shares memory with an input that is written
};

class Intake {
 public:
  struct Entry {
    Binding::Kind kind = Binding::Kind::Ignored;
    int buffer = -1;
    DType dtype = DType::Other;
    Device device = Device::Other;
    LayoutSlots layout;
    SizeSlot integer = 0;
    BufferDemands demands;
  };

  // `call` is null for the inputs. Begins a stage of `table`, which gains the symbols that the group defines.
  Intake(const Plan& plan, const HostCall* call, std::span<const BufferDemands> demands, SizeTable& table);

  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }

  // Gives the group's symbols their values, and throws an InputError for any value that the plan cannot use.
  void read(Host& host, std::span<const HostValue> values, std::span<Reading> readings, SizeValues& sizes) const;

  // What holds of the values that were just read. It says nothing of indices.
  [[nodiscard]] Facts facts(std::span<const Reading> readings, const SizeValues& sizes) const;

 private:
  struct SymbolSource {
    enum class From : std::uint8_t { Integer, Size, Stride };
    int symbol;
    Interval range;
    std::size_t entry;
    From from;
    std::size_t dim;
  };

  void find_symbols(std::span<const Binding> bindings, SizeTable& table);
  void read_value(Host& host, std::size_t index, HostValue value, Reading& reading) const;
  void bind_symbol(const SymbolSource& source, const Reading& reading, SizeValues& sizes) const;
  void check_tensor(std::size_t index, Reading& reading, const SizeValues& sizes) const;
  void check_copy_is_faithful(std::size_t index, const TensorInfo& tensor, Dims strides) const;
  [[nodiscard]] std::string expected_tensor(std::size_t index) const;
  [[noreturn]] void reject(std::size_t index, const std::string& expected, const std::string& found) const;

  const Plan& plan_;
  const HostCall* call_;
  int stage_;
  std::vector<Entry> entries_;
  std::vector<SymbolSource> sources_;
};

inline bool is_aligned(const std::byte* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; }

}  // namespace flyback
