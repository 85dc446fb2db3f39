// A Python function with its arguments, of which some are left open for a host call's operands.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace flyback {

namespace nb = nanobind;

// Stands for an operand among the arguments.
struct Slot {
  std::size_t index = 0;
};

// All of it needs the GIL.
class HostCallable {
 public:
  using OperandSource = std::function<nb::object(std::size_t index)>;

  // `description` is (function, args, kwargs).
  explicit HostCallable(nb::handle description);

  // One more than the highest index of any Slot.
  [[nodiscard]] std::size_t operand_count() const { return operand_count_; }

  nb::object operator()(const OperandSource& operand) const;

 private:
  struct Argument {
    enum class Kind : std::uint8_t { Constant, Operand, List, Tuple, Dict };
    Kind kind = Kind::Constant;
    nb::object constant;
    std::size_t operand = 0;
    std::vector<Argument> items;  // of a Dict: each key, then its value
  };

  Argument parse(nb::handle value);
  static nb::object build(const Argument& argument, const OperandSource& operand);

  nb::object function_;
  std::vector<Argument> arguments_;  // the positional ones first
  std::size_t positional_count_ = 0;
  nb::object keywords_;  // a tuple, or null if there are none
  std::size_t operand_count_ = 0;
};

}  // namespace flyback
