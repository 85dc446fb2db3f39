// The words, numbers and expressions that both text forms are made of.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/draw.h"
#include "ir/op.h"
#include "plan/expr.h"
#include "plan/target.h"
#include "support/error.h"

namespace flyback {

// Gives the leaf that a name in an expression stands for.
using Scope = std::function<std::optional<Expr>(std::string_view name)>;

using Symbols = std::map<int, Expr>;

// 3 for the name "s3" and the prefix 's'.
std::optional<int> number_in(std::string_view name, char prefix);

// A cursor over one line. `accept` and its kin move on only if they match; the rest throw an InputError if they do not.
class LineReader {
 public:
  LineReader(std::string_view line, int number) : line_(line), rest_(line), number_(number) {}

  // The lines that hold more than a comment.
  static std::vector<LineReader> lines_of(std::string_view text);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw InputError(concat("line ", number_, ": ", parts..., " in '", line_, "'"));
  }

  bool at_end();
  void expect_end();
  bool next_is(std::string_view token);
  bool accept(std::string_view token);
  void expect(std::string_view token);

  std::string_view peek_word();
  std::string_view word();
  std::int64_t integer();
  int small_integer();
  std::string quoted_string();
  Scalar scalar(DType dtype);

  // The place of the next word among `names`.
  std::optional<std::size_t> accept_one_of(std::span<const std::string_view> names);
  std::optional<Op> accept_op();
  std::optional<DType> accept_dtype();
  std::optional<Device> accept_device();
  DType dtype();
  Reduction reduction();

  Draw draw(const Scope& scope);
  Expr expr(const Scope& scope);
  Expr condition(const Scope& scope);  // "a >= b" or "a < b", as an expression that is >= 0 where it holds

  // "s0 in [2, inf] hint 8"
  bool accept_symbol(Symbols& symbols);

  // Calls `item` for each of a list's items, which commas separate.
  void list(std::string_view open, std::string_view close, const std::function<void()>& item);

 private:
  template <class Number>
  Number number(std::string_view what);
  [[noreturn]] void fail_expected(std::string_view what);
  Expr term(const Scope& scope);
  Expr factor(const Scope& scope);

  std::string_view line_;
  std::string_view rest_;
  int number_;
  int depth_ = 0;
};

// The symbol of that name, if it has been declared.
std::optional<Expr> find_symbol(const Symbols& symbols, std::string_view name);

}  // namespace flyback
