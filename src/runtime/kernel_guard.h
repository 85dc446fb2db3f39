// All that one variant of a declared kernel asks of a call. It alone gives the plan's symbols their values, so a launch
// goes by the very numbers that were checked.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/kernel_set.h"
#include "runtime/limit.h"

namespace flyback {

class KernelGuard {
 public:
  static constexpr int kMostSymbols = 512;
  using Symbols = std::array<std::int64_t, kMostSymbols>;
  using Arguments = std::span<const KernelArgument>;

  // The checks, in the order that they are made.
  enum class Stage : std::uint8_t { Count, Kind, Rank, Device, DType, Range, Size, Stride, Limit, Address, Passed };

  // The first check that failed. A greater verdict got further.
  struct Verdict {
    Stage stage = Stage::Passed;
    std::uint32_t index = 0;

    [[nodiscard]] bool passed() const { return stage == Stage::Passed; }
    friend auto operator<=>(const Verdict&, const Verdict&) = default;
  };

  // It reads as "it needs <subject><wanted>, but <found>". The last may be empty.
  struct Reason {
    std::string subject;
    std::string wanted;
    std::string found;
  };

  // `plan` must outlive it.
  explicit KernelGuard(const Plan& plan);

  // Sets the plan's symbols, as far as it gets.
  Verdict check(Arguments arguments, int multiprocessors, Symbols& symbols) const;
  [[nodiscard]] Reason explain(Verdict verdict, Arguments arguments, const Symbols& symbols) const;

 private:
  // A tensor's size or stride, or a scalar's value.
  struct Place {
    std::uint32_t input = 0;
    std::uint32_t dim = 0;
  };
  struct Input {
    Binding::Kind kind = Binding::Kind::Ignored;
    DType dtype = DType::Other;
    Device device = Device::Other;
    bool is_mapped = false;  // TMA reads its address even if it is empty
    std::uintptr_t alignment = 1;
    std::size_t rank = 0;
  };
  struct Source {
    Place place;
    int symbol = 0;
    Interval range;
  };
  struct Equality {
    Place place;
    Formula expected;
  };
  struct StrideSymbol {
    int symbol = 0;
    Interval range;
    std::vector<Place> places;
    std::vector<Limit> own_limits;  // those that mention no other symbol
  };

  void add_inputs();
  void add_sizes(std::vector<bool>& defined);
  void add_strides(std::vector<bool>& defined);
  void add_allocation(const Buffer& buffer);
  void add_launch(const Launch& launch);
  void add_argument(const Parameter& parameter, const LaunchArgument& argument);
  void find_own_limits();

  [[nodiscard]] Verdict check_types(Arguments arguments) const;
  [[nodiscard]] std::int64_t value_at(Place place, Arguments arguments) const;
  void bind(const StrideSymbol& stride, Arguments arguments, Symbols& symbols) const;

  [[nodiscard]] std::string name_of(std::size_t input) const;
  [[nodiscard]] std::string name_of(Place place, const char* what) const;
  [[nodiscard]] std::string values_in(const Expr& size, const Symbols& symbols) const;

  const Plan* plan_;
  std::vector<Input> inputs_;
  std::vector<Source> sources_;
  std::vector<Equality> sizes_;
  std::vector<StrideSymbol> stride_symbols_;
  std::vector<Equality> strides_;
  LimitList limits_;
};

}  // namespace flyback
