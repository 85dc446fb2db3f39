// The text of the values and calls that plans and graphs share.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace flyback {

struct CallPrinter {
  char prefix;                                           // of a buffer's name
  std::function<std::optional<Layout>(int)> own_layout;  // left out of a TensorRef that has it

  [[nodiscard]] std::string text(const TensorRef& ref) const;
  [[nodiscard]] std::string text(const std::vector<Operand>& operands) const;
  [[nodiscard]] std::string text(const std::vector<Binding>& bindings) const;
  [[nodiscard]] std::string text(const MatMul& call) const;
  [[nodiscard]] std::string text(const HostCall& call) const;
};

}  // namespace flyback
