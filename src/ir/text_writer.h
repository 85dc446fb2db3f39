// What the printers of both IRs share.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ir/draw.h"
#include "ir/op.h"
#include "plan/expr.h"

namespace flyback {

// The shortest text that reads back as the same bits of `dtype`.
std::string scalar_text(const Scalar& value, DType dtype);

// Gathers symbols, to declare each once.
class SymbolDeclarations {
 public:
  void add(const Expr& e);
  void add(const Draw& draw) {
    for (const DrawSize& size : kDrawSizes) add(draw.*size.member);
  }
  [[nodiscard]] int count() const { return lines_.empty() ? 0 : lines_.rbegin()->first + 1; }
  [[nodiscard]] std::string text() const;

 private:
  std::map<int, std::string> lines_;
};

}  // namespace flyback
