#include "ir/text_reader.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "ir/parse.h"

namespace flyback {
namespace {

constexpr int kMaxDepth = 200;  // keeps the stack bounded
constexpr std::size_t kMaxIdDigits = 7;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word_character(char c) { return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

}  // namespace

std::optional<int> number_in(std::string_view name, char prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  name.remove_prefix(1);
  if (name.empty() || name.size() > kMaxIdDigits || !std::ranges::all_of(name, is_digit)) return std::nullopt;
  return std::stoi(std::string(name));
}

std::optional<Expr> find_symbol(const Symbols& symbols, std::string_view name) {
  const auto found = symbols.find(number_in(name, 's').value_or(-1));
  return found == symbols.end() ? std::nullopt : std::optional(found->second);
}

std::vector<LineReader> LineReader::lines_of(std::string_view text) {
  std::vector<LineReader> lines;
  for (int number = 1; !text.empty(); ++number) {
    const std::size_t length = std::min(text.find('\n'), text.size());
    LineReader line(text.substr(0, length), number);
    if (!line.at_end()) lines.emplace_back(line.rest_, number);
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return lines;
}

void LineReader::fail_expected(std::string_view what) {
  fail("expected ", what, at_end() ? " at the end" : concat(" before '", rest_, "'"));
}

bool LineReader::at_end() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size()));
  return rest_.empty() || rest_.front() == '#';
}

void LineReader::expect_end() {
  if (!at_end()) fail("unexpected '", rest_, "'");
}

bool LineReader::next_is(std::string_view token) {
  if (at_end()) return false;
  return is_word_character(token.front()) ? peek_word() == token : rest_.starts_with(token);
}

bool LineReader::accept(std::string_view token) {
  if (!next_is(token)) return false;
  rest_.remove_prefix(token.size());
  return true;
}

void LineReader::expect(std::string_view token) {
  if (!accept(token)) fail_expected(concat('\'', token, '\''));
}

std::string_view LineReader::peek_word() {
  if (at_end()) return {};
  return {rest_.begin(), std::ranges::find_if_not(rest_, is_word_character)};
}

std::string_view LineReader::word() {
  const std::string_view name = peek_word();
  if (name.empty()) fail_expected("a name");
  rest_.remove_prefix(name.size());
  return name;
}

template <class Number>
Number LineReader::number(std::string_view what) {
  if (at_end()) fail_expected(what);
  Number value{};
  const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  if (error == std::errc::result_out_of_range) fail("a number is out of range");
  if (error != std::errc()) fail_expected(what);
  rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
  return value;
}

std::int64_t LineReader::integer() { return number<std::int64_t>("an integer"); }
int LineReader::small_integer() { return number<int>("an integer"); }

std::string LineReader::quoted_string() {
  expect("\"");
  const auto take = [&] {
    if (rest_.empty()) fail("a string has no closing quote");
    const char c = rest_.front();
    rest_.remove_prefix(1);
    return c;
  };
  std::string text;
  for (char c = take(); c != '"'; c = take()) {
    if (c == '\\') {
      c = take();
      if (c == 'x') {
        const std::array<char, 2> hex{take(), take()};
        unsigned char byte = 0;
        const char* end = hex.data() + hex.size();
        if (std::from_chars(hex.data(), end, byte, 16).ptr != end) fail("\\x needs two hexadecimal digits");
        c = static_cast<char>(byte);
      } else if (c != '"' && c != '\\') {
        fail("unknown escape \\", c);
      }
    }
    text += c;
  }
  return text;
}

Scalar LineReader::scalar(DType dtype) {
  if (dtype == DType::Other) fail("a constant needs a type");
  if (!is_float(dtype)) {
    const Scalar value = integer();
    if (convert(value, dtype) != value) fail("the constant does not fit in ", dtype);
    return value;
  }
  const double sign = accept("-") ? -1 : 1;
  if (!accept("nan")) return convert(sign * number<double>("a number"), dtype);
  std::int64_t fraction = std::int64_t{1} << 51;
  if (accept("(")) {
    fraction = integer();
    if (fraction <= 0 || fraction >= std::int64_t{1} << 52) fail("a NaN's fraction must be nonzero and fit in 52 bits");
    expect(")");
  }
  return std::copysign(std::bit_cast<double>(std::int64_t{0x7ff} << 52 | fraction), sign);
}

std::optional<std::size_t> LineReader::accept_one_of(std::span<const std::string_view> names) {
  for (std::size_t k = 0; k < names.size(); ++k) {
    if (accept(names[k])) return k;
  }
  return std::nullopt;
}

std::optional<Op> LineReader::accept_op() {
  for (std::size_t k = 0; k < kOps.size(); ++k) {
    if (accept(kOps[k].name)) return static_cast<Op>(k);
  }
  return std::nullopt;
}

std::optional<DType> LineReader::accept_dtype() {
  for (std::size_t k = 0; k < kDTypes.size(); ++k) {
    if (accept(kDTypes[k].name)) return static_cast<DType>(k);
  }
  return std::nullopt;
}

std::optional<Device> LineReader::accept_device() {
  for (const Device device : {Device::Cpu, Device::Cuda, Device::Other}) {
    if (accept(to_string(device))) return device;
  }
  return std::nullopt;
}

DType LineReader::dtype() {
  if (const auto found = accept_dtype()) return *found;
  fail_expected("a type");
}

Reduction LineReader::reduction() {
  if (const auto found = accept_one_of(kReductions)) return static_cast<Reduction>(*found);
  fail_expected("a reduction");
}

Draw LineReader::draw(const Scope& scope) {
  const std::optional<std::size_t> distribution = accept_one_of(kDistributions);
  if (!distribution) fail_expected("a distribution");
  Draw draw;
  draw.distribution = static_cast<Distribution>(*distribution);
  if (accept("below")) draw.range = integer();
  if (accept("widest")) draw.widest = small_integer();
  for (const auto& [name, member] : kDrawSizes) {
    if (accept(name)) draw.*member = expr(scope);
  }
  return draw;
}

Expr LineReader::expr(const Scope& scope) {
  Expr sum = term(scope);
  while (next_is("+") || (next_is("-") && !next_is("->"))) {
    accept("+");  // a minus belongs to its term
    sum += term(scope);
  }
  return sum;
}

Expr LineReader::term(const Scope& scope) {
  Expr result = factor(scope);
  while (accept("*")) result *= factor(scope);
  return result;
}

Expr LineReader::factor(const Scope& scope) {
  const auto inner = [&](std::string_view before) {
    expect(before);
    if (++depth_ > kMaxDepth) fail("an expression is nested too deeply");
    Expr result = before == "-" ? -factor(scope) : expr(scope);
    --depth_;
    return result;
  };
  if (next_is("-")) return rest_.size() > 1 && is_digit(rest_[1]) ? integer() : inner("-");
  if (next_is("(")) {
    Expr result = inner("(");
    expect(")");
    return result;
  }
  if (peek_word().empty()) fail_expected("an expression");
  if (is_digit(rest_.front())) return integer();

  constexpr std::array<std::string_view, 4> kNames{"div", "mod", "min", "max"};
  constexpr std::array<Expr (*)(const Expr&, const Expr&), 4> kFunctions{floor_div, mod, min, max};
  if (const auto function = accept_one_of(kNames)) {
    const Expr left = inner("(");
    const Expr right = inner(",");
    expect(")");
    return kFunctions[*function](left, right);
  }
  const std::string_view name = word();
  if (const auto leaf = scope(name)) return *leaf;
  fail('\'', name, "' is not a symbol, axis or checked index here");
}

Expr LineReader::condition(const Scope& scope) {
  const Expr left = expr(scope);
  if (accept(">=")) return left - expr(scope);
  if (accept("<")) return expr(scope) - left - 1;
  fail_expected("'>=' or '<'");
}

bool LineReader::accept_symbol(Symbols& symbols) {
  const std::optional<int> id = number_in(peek_word(), 's');
  if (!id) return false;
  word();
  Interval range;
  expect("in");
  expect("[");
  if (!accept("-inf")) range.low = integer();
  expect(",");
  if (!accept("inf")) range.high = integer();
  expect("]");
  if (range.low > range.high) fail("the range is empty");
  expect("hint");
  if (!symbols.emplace(*id, Expr::symbol(*id, range, integer())).second) fail('s', *id, " is declared twice");
  return true;
}

void LineReader::list(std::string_view open, std::string_view close, const std::function<void()>& item) {
  expect(open);
  if (accept(close)) return;
  do {
    item();
  } while (accept(","));
  expect(close);
}

Expr parse_expr(std::string_view text, std::span<const Expr> leaves) {
  LineReader line(text, 1);
  Expr result = line.expr([&](std::string_view name) -> std::optional<Expr> {
    const auto found = std::ranges::find_if(leaves, [&](const Expr& leaf) { return to_string(leaf) == name; });
    return found == leaves.end() ? std::nullopt : std::optional(*found);
  });
  line.expect_end();
  return result;
}

}  // namespace flyback
