// Arithmetic, comparisons and conversions within one thread.
#include <cfenv>

#include "machine.h"

namespace simulator {
namespace {

__extension__ using i128 = __int128;  // holds any operand with its sign, so one function serves every type

i128 integer_of(Type type, u64 word) {
  return type.is_signed ? i128{static_cast<i64>(type.extend(word))} : type.extend(word);
}

// Wraps where the product of two 64-bit numbers would overflow.
i128 product(i128 a, i128 b) { return static_cast<i128>(static_cast<__uint128_t>(a) * static_cast<__uint128_t>(b)); }

template <class Compute>
Action integer_action(const Statement& s, Type type, Compute compute) {
  return [type, compute, d = s.reg(0), a = s.reg(1), b = s.reg_or(2, kTrue)](Thread& t) {
    t[d] = static_cast<u64>(compute(integer_of(type, t[a]), integer_of(type, t[b])));
  };
}

// add, sub, mul and mad, and their forms with a carry.
Action decode_sum(Statement& s, Type type) {
  const bool takes_carry = s.name.ends_with('c');
  const bool gives_carry = s.take("cc");
  const bool subtracts = s.name.starts_with("sub");
  const bool multiplies = s.name[0] == 'm';
  const int part = s.take_one_of({"lo", "hi", "wide"});
  const int shift = part == 1 ? type.bits : 0;
  const u64 mask = low_bits(part == 2 ? 2 * type.bits : type.bits);
  const int addend = s.name == "mul" ? -1 : s.reg(multiplies ? 3 : 2);
  return [=, d = s.reg(0), a = s.reg(1), b = s.reg(2)](Thread& t) {
    const i128 left = multiplies ? product(integer_of(type, t[a]), integer_of(type, t[b])) >> shift : t[a];
    const i128 right = i128{addend < 0 ? 0 : t[addend] & mask} + (takes_carry && t.carry ? 1 : 0);
    const i128 sum = (left & mask) + (subtracts ? -right : right);
    if (gives_carry) t.carry = sum < 0 || sum > mask;
    t[d] = static_cast<u64>(sum);
  };
}

Action decode_bits(Statement& s, Type type) {
  const int d = s.reg(0);
  const int a = s.reg(1);
  const int b = s.reg(2);
  const u32 bits = type.bits;
  if (s.name == "shl") return [=](Thread& t) { t[d] = t.word(b) < bits ? t[a] << t.word(b) : 0; };
  if (s.name == "shr") return [=](Thread& t) { t[d] = integer_of(type, t[a]) >> std::min(t.word(b), bits); };
  const int c = s.reg(3);
  if (s.name == "shf") {
    const bool is_left = s.take_one_of({"l", "r"}) == 0;
    return [=, wraps = s.take_one_of({"wrap", "clamp"}) == 0](Thread& t) {
      const u32 count = wraps ? t.word(c) % 32 : std::min(t.word(c), 32U);
      t[d] = (t[b] << 32 | t.word(a)) >> (is_left ? 32 - count : count);
    };
  }
  if (s.name == "prmt") {
    return [=](Thread& t) {
      u64 picked = 0;
      for (int place = 0; place < 4; ++place) {
        const u32 choice = t.word(c) >> 4 * place;
        const u64 byte = (t[b] << 32 | t.word(a)) >> 8 * (choice & 7) & 0xff;
        picked |= ((choice & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * place;
      }
      t[d] = picked;
    };
  }
  if (s.name == "bfe") {
    return [=](Thread& t) {
      const Type field{static_cast<int>(std::min(t.word(c) & 0xff, bits)), type.is_signed};
      t[d] = field.bits == 0 ? 0 : field.extend(integer_of(type, t[a]) >> std::min(t.word(b) & 0xff, bits));
    };
  }
  return [=, length = s.reg(4)](Thread& t) {  // bfi
    const u32 start = t.word(c) & 0xff;
    const u64 field = start < bits ? low_bits(t.word(length) & 0xff) << start : 0;
    t[d] = (t[b] & ~field) | (t[a] << start % 64 & field);
  };
}

bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

Action decode_integer(Statement& s, Type type) {
  const std::string& name = s.name;
  if (is_one_of(name, {"add", "addc", "sub", "subc", "mul", "mad", "madc"})) return decode_sum(s, type);
  if (is_one_of(name, {"shl", "shr", "shf", "prmt", "bfe", "bfi"})) return decode_bits(s, type);
  if (name == "and") return integer_action(s, type, std::bit_and{});
  if (name == "or") return integer_action(s, type, std::bit_or{});
  if (name == "xor") return integer_action(s, type, std::bit_xor{});
  if (name == "not") return integer_action(s, type, [](i128 a, i128) { return ~a; });
  if (name == "neg") return integer_action(s, type, [](i128 a, i128) { return -a; });
  if (name == "abs") return integer_action(s, type, [](i128 a, i128) { return a < 0 ? -a : a; });
  if (name == "min") return integer_action(s, type, [](i128 a, i128 b) { return std::min(a, b); });
  if (name == "max") return integer_action(s, type, [](i128 a, i128 b) { return std::max(a, b); });
  if (name == "div") return integer_action(s, type, [](i128 a, i128 b) { return b == 0 ? -1 : a / b; });
  if (name == "rem") return integer_action(s, type, [](i128 a, i128 b) { return b == 0 ? -1 : a % b; });
  if (name == "popc") return integer_action(s, type, [](u64 a, i128) { return std::popcount(a); });
  if (name == "clz")
    return integer_action(s, type, [type](u64 a, i128) { return std::countl_zero(a) - 64 + type.bits; });
  throw Unsupported{};
}

// What .ftz does to float32 on the way in and out.
double flushed(double x, bool flushes) { return flushes && std::fabs(x) < 0x1p-126 ? std::copysign(0.0, x) : x; }
double saturated(double x, bool saturates) { return !saturates ? x : x > 0 ? std::min(x, 1.0) : 0.0; }

Action in_rounding_mode(int place, Action action) {
  if (place <= 0) return action;
  return [action = std::move(action), mode = std::array{FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[place - 1]](Thread& t) {
    std::fesetround(mode);
    action(t);
    std::fesetround(FE_TONEAREST);
  };
}

using RealFunction = double (*)(double, double, double);

// A float32 result that is rounded from double is the correctly rounded one, but for fma.
RealFunction real_function(Statement& s, Type type) {
  using D = double;
  const std::string& name = s.name;
  if (name == "add") return [](D a, D b, D) { return a + b; };
  if (name == "sub") return [](D a, D b, D) { return a - b; };
  if (name == "mul") return [](D a, D b, D) { return a * b; };
  if (name == "div") return [](D a, D b, D) { return a / b; };
  if (name == "fma" && type.bits == 32) return [](D a, D b, D c) -> D { return std::fmaf(a, b, c); };
  if (name == "fma") return [](D a, D b, D c) { return std::fma(a, b, c); };
  if (name == "neg") return [](D a, D, D) { return -a; };
  if (name == "abs") return [](D a, D, D) { return std::fabs(a); };
  if (name == "rcp") return [](D a, D, D) { return 1 / a; };
  if (name == "sqrt") return [](D a, D, D) { return std::sqrt(a); };
  if (name == "rsqrt") return [](D a, D, D) { return 1 / std::sqrt(a); };
  if (name == "ex2") return [](D a, D, D) { return std::exp2(a); };
  if (name == "lg2") return [](D a, D, D) { return std::log2(a); };
  if (name == "sin") return [](D a, D, D) { return std::sin(a); };
  if (name == "cos") return [](D a, D, D) { return std::cos(a); };
  if (name == "tanh") return [](D a, D, D) { return std::tanh(a); };
  if (name == "copysign") return [](D a, D b, D) { return std::copysign(b, a); };
  // -0 is less than 0.
  static constexpr RealFunction kLeast = [](D a, D b, D) {
    return a == b && std::signbit(a) ? a : a == b ? b : std::fmin(a, b);
  };
  static constexpr RealFunction kMost = [](D a, D b, D) { return -kLeast(-a, -b, 0); };
  if (name != "min" && name != "max") throw Unsupported{};
  if (!s.take("NaN")) return name == "min" ? kLeast : kMost;
  if (name == "min") return [](D a, D b, D) { return std::isunordered(a, b) ? a + b : kLeast(a, b, 0); };
  return [](D a, D b, D) { return std::isunordered(a, b) ? a + b : kMost(a, b, 0); };
}

Action decode_real(Statement& s, Type type) {
  if (type.count > 1) throw Unsupported{};
  s.ignore({"approx", "full"});
  const bool flushes = s.take("ftz") && type.bits == 32;
  const bool saturates = s.take("sat");
  const RealFunction compute = real_function(s, type);
  return in_rounding_mode(
      s.take_one_of({"rn", "rz", "rm", "rp"}),
      [=, d = s.reg(0), a = s.reg(1), b = s.reg_or(2, s.reg(1)), c = s.reg_or(3, s.reg(1))](Thread& t) {
        const auto in = [&](int reg) { return flushed(type.value_of(t[reg]), flushes); };
        t[d] = type.word_of(saturated(flushed(compute(in(a), in(b), in(c)), flushes), saturates));
      });
}

Action decode_conversion(Statement& s) {
  const Type to = s.take_type();
  const Type from = s.take_type();
  const bool saturates = s.take("sat");
  const int d = s.reg(0);
  const int a = s.reg(1);
  const i128 most = low_bits(to.bits - (to.is_signed ? 1 : 0));
  const i128 least = to.is_signed ? -most - 1 : 0;
  if (!to.is_float() && !from.is_float()) {
    return [=](Thread& t) {
      const i128 value = integer_of(from, t[a]);
      t[d] = to.extend(saturates ? std::clamp(value, least, most) : value);
    };
  }
  const int to_whole = s.take_one_of({"rni", "rzi", "rmi", "rpi"});
  const int mode = std::max(to_whole, s.take_one_of({"rn", "rz", "rm", "rp"}));
  if (!from.is_float()) {
    return in_rounding_mode(mode, [=](Thread& t) {
      const i128 value = integer_of(from, t[a]);
      t[d] = to.word_of(to.bits == 32 ? static_cast<float>(value) : static_cast<double>(value));
    });
  }
  const bool flushes = s.take("ftz");
  const auto read = [=](u64 word) {
    const double value = flushed(from.value_of(word), flushes);
    return to_whole >= 0 ? std::nearbyint(value) : value;
  };
  if (!to.is_float()) {
    const u64 of_nan = from.bits == 64 || to.bits == 64 ? u64{1} << (to.bits - 1) : 0;
    return in_rounding_mode(mode, [=](Thread& t) {
      const double value = std::clamp(read(t[a]), -0x1p64, 0x1p64);
      t[d] = to.extend(std::isnan(value) ? of_nan : std::clamp(static_cast<i128>(value), least, most));
    });
  }
  return in_rounding_mode(mode, [=, low = s.reg_or(2, a), stays_finite = s.take("satfinite")](Thread& t) {
    const auto convert = [&](u64 word) { return to.word_of(saturated(read(word), saturates), stays_finite); };
    const u64 high = to.count == 2 ? convert(from.count == 2 ? t[a] >> from.bits : t[a]) << to.bits : 0;
    t[d] = high | convert(t[low]);
  });
}

Action decode_comparison(Statement& s) {
  // Each relation is a set of the four outcomes.
  constexpr int kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8;
  int relation =
      1 + s.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (relation == 0)
    relation =
        std::array{0, kLess, kLess | kEqual, kGreater, kGreater | kEqual}[1 + s.take_one_of({"lo", "ls", "hi", "hs"})];
  const Type type = s.take_type();
  if (s.operands.size() > 3 || s.operands[0].registers.size() > 1 || type.count > 1) throw Unsupported{};
  return [=, flushes = s.take("ftz"), d = s.reg(0), a = s.reg(1), b = s.reg(2)](Thread& t) {
    const auto outcome = [](auto x, auto y) { return x < y ? kLess : x == y ? kEqual : x > y ? kGreater : kUnordered; };
    const int found = type.is_float()
                          ? outcome(flushed(type.value_of(t[a]), flushes), flushed(type.value_of(t[b]), flushes))
                          : outcome(integer_of(type, t[a]), integer_of(type, t[b]));
    t[d] = (found & relation) != 0 ? 1 : 0;
  };
}

Action decode_move(Statement& s) {
  const std::vector<int>& to = s.operands.at(0).registers;
  const std::vector<int>& from = s.operands.at(1).registers;
  const u64 bits = s.take_type().bits / std::max(to.size(), from.size());
  if (to.size() == from.size()) {
    return [d = to[0], a = from[0], offset = s.operands[1].offset](Thread& t) { t[d] = t[a] + offset; };
  }
  return [=](Thread& t) {
    u64 whole = 0;
    for (u64 i = 0; i < from.size(); ++i)
      whole |= (from.size() > 1 ? t[from[i]] & low_bits(bits) : t[from[i]]) << i * bits;
    for (u64 i = 0; i < to.size(); ++i) t[to[i]] = whole >> i * bits;
  };
}

}  // namespace

Action decode_scalar(Statement& s) {
  if (s.name == "mov") return decode_move(s);
  if (s.name == "cvt") return decode_conversion(s);
  if (s.name == "setp") return decode_comparison(s);
  const Type type = s.take_type();
  if (s.name == "selp") {
    return [d = s.reg(0), a = s.reg(1), b = s.reg(2), c = s.reg(3)](Thread& t) { t[d] = t[t.holds(c) ? a : b]; };
  }
  return type.is_float() ? decode_real(s, type) : decode_integer(s, type);
}

}  // namespace simulator
