// For each point of the other axes, each instruction in turn is computed at every point of the reduced ones. The writes
// are held back to the end, so that every load sees old values.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "ir/dependence.h"
#include "ir/interpret.h"
#include "ir/points.h"
#include "ir/scalar_math.h"
#include "plan/float_bits.h"
#include "support/error.h"

namespace flyback {
namespace {

static_assert(std::endian::native == std::endian::little, "an element is copied to and from the low bytes of a word");

double from_float16(std::uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const double fraction = static_cast<double>(bits & 1023);
  double size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  return (bits & 0x8000) != 0 ? -size : size;
}

Scalar decode(std::span<const std::byte> element, DType storage) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, element.data(), element.size());
  switch (storage) {
    case DType::Float16: return from_float16(bits);
    case DType::BFloat16: return double{std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16))};
    case DType::Float32: return double{std::bit_cast<float>(static_cast<std::uint32_t>(bits))};
    case DType::Float64: return std::bit_cast<double>(bits);
    default: return convert(static_cast<std::int64_t>(bits), storage);
  }
}

void encode(const Scalar& value, DType storage, std::span<std::byte> element) {
  const Scalar rounded = convert(value, storage);
  std::uint64_t bits = std::visit([](auto x) { return std::bit_cast<std::uint64_t>(x); }, rounded);
  if (storage == DType::Float16) {
    bits = float16_bits(std::get<double>(rounded));
  } else if (compute_type(storage) == DType::Float32) {
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(std::get<double>(rounded)));
    if (storage == DType::BFloat16) bits >>= 16;
  }
  std::memcpy(element.data(), &bits, element.size());
}

class KernelInterpreter {
 public:
  KernelInterpreter(const Kernel& kernel, const std::vector<std::span<std::byte>>& buffers,
                    const std::vector<std::int64_t>& symbols)
      : kernel_(kernel), dependence_(kernel), buffers_(buffers), symbols_(symbols), values_(kernel.body.size()) {}

  void run() {
    // Each box has size 1 along the other's axes.
    Point outer_sizes;
    Point inner_sizes;
    for (const Axis& axis : kernel_.axes) {
      const std::int64_t extent = evaluate(axis.extent);
      outer_sizes.push_back(axis.reduced ? 1 : extent);
      inner_sizes.push_back(axis.reduced ? extent : 1);
    }
    for_each_point(inner_sizes, [&](const Point& point) { inner_points_.push_back(point); });
    for_each_point(outer_sizes, [&](const Point& point) {
      outer_ = point;
      for (int id = 0; std::cmp_less(id, kernel_.body.size()); ++id) run_instr(id);
      for (const Write& write : kernel_.writes) {
        for_each_inner(dependence_.varies_in_pass(write), [&] {
          pending_.push_back({&write, element(write.buffer, write.storage, write.index), value(write.value)});
        });
      }
    });
    for (auto [write, place, stored] : pending_) {
      const DType storage = write->storage;
      if (write->accumulates) {
        stored = evaluate_op(op_of(write->reduction), storage, std::array{decode(place, storage), stored});
      }
      encode(stored, storage, place);
    }
  }

 private:
  struct PendingWrite {
    const Write* write;
    std::span<std::byte> place;
    Scalar value;
  };

  // Visits every point of the reduced axes, or visits once for what does not vary with them.
  template <class Visit>
  void for_each_inner(bool varies, Visit visit) {
    for (inner_ = 0; inner_ < (varies ? inner_points_.size() : 1); ++inner_) visit();
  }

  [[nodiscard]] const Scalar& value(int id) const {
    return values_[static_cast<std::size_t>(id)][dependence_.varies_in_pass(id) ? inner_ : 0];
  }

  [[nodiscard]] std::int64_t evaluate(const Expr& e) const {
    return e.evaluate_with([this](const Atom& atom) {
      const auto id = static_cast<std::size_t>(atom.id);
      if (atom.kind == AtomKind::Loaded) return std::get<std::int64_t>(value(atom.id));
      if (atom.kind == AtomKind::Axis) return kernel_.axes[id].reduced ? inner_points_[inner_][id] : outer_[id];
      if (id >= symbols_.size()) throw InputError(concat("the kernel needs a value for s", id));
      return symbols_[id];
    });
  }

  [[nodiscard]] std::span<std::byte> element(int buffer, DType storage, const Expr& index) const {
    if (std::cmp_greater_equal(buffer, buffers_.size())) throw InputError(concat("the kernel needs buffer b", buffer));
    const std::span<std::byte> bytes = buffers_[static_cast<std::size_t>(buffer)];
    const auto width = static_cast<std::size_t>(bytes_of(storage));
    const std::int64_t at = evaluate(index);
    const bool in_bounds = at >= 0 && std::cmp_less(at, bytes.size() / width);
    FLYBACK_ASSERT(in_bounds, 'b', buffer, '[', index, "] is element ", at, " of ", bytes.size() / width);
    return bytes.subspan(static_cast<std::size_t>(at) * width, width);
  }

  void run_instr(int id) {
    const Instr& instr = kernel_.body[static_cast<std::size_t>(id)];
    std::vector<Scalar>& results = values_[static_cast<std::size_t>(id)];
    results.clear();
    if (instr.kind != InstrKind::Reduce && instr.kind != InstrKind::Scan) {
      return for_each_inner(dependence_.varies_in_pass(id), [&] { results.push_back(compute(instr)); });
    }
    ScalarReducer reducer(instr.reduction, operand(instr, 0).type);
    for_each_inner(true, [&] {
      reducer.add(value(instr.operands[0]), gives_position(instr.reduction) ? evaluate(instr.index) : 0);
      if (instr.kind == InstrKind::Scan) results.push_back(reducer.result());
    });
    if (instr.kind == InstrKind::Reduce) results.push_back(reducer.result());
  }

  [[nodiscard]] const Instr& operand(const Instr& instr, std::size_t position) const {
    return kernel_.body[static_cast<std::size_t>(instr.operands[position])];
  }

  [[nodiscard]] Scalar compute(const Instr& instr) const {
    std::vector<Scalar> operands;
    for (const int id : instr.operands) operands.push_back(value(id));
    const bool holds = std::ranges::all_of(instr.guard, [&](const Expr& e) { return evaluate(e) >= 0; });
    switch (instr.kind) {
      case InstrKind::Constant: return instr.value;
      case InstrKind::Index: return evaluate(instr.index);
      case InstrKind::Test: return std::int64_t{evaluate(instr.index) >= 0};
      case InstrKind::Random:
        return evaluate_draw(*instr.draw, instr.type, evaluate(instr.index),
                             [&](const Expr& e) { return evaluate(e); });
      case InstrKind::Load:
        if (!holds) return convert(std::int64_t{0}, instr.type);
        return decode(element(instr.buffer, instr.storage, instr.index), instr.storage);
      case InstrKind::Apply:
        // A divisor that has been through a CheckDivisor is 0 only where its guard failed.
        if ((instr.op == Op::Div || instr.op == Op::Rem) && kernel_.device == Device::Cpu &&
            operand(instr, 1).kind != InstrKind::CheckDivisor) {
          check_divisor(operands[1]);
        }
        return evaluate_op(instr.op, operand(instr, operands.size() - 1).type, operands);
      case InstrKind::Convert: return convert(operands[0], instr.type);
      case InstrKind::Round: return convert(operands[0], instr.storage);
      case InstrKind::CheckIndex:
        return holds ? checked_index(std::get<std::int64_t>(operands[0]), evaluate(instr.index), instr.wraps) : 0;
      case InstrKind::CheckDivisor:
        if (holds) check_divisor(operands[0]);
        return operands[0];
      case InstrKind::Supplied: throw InternalError("flyback bug: only a template can run this kernel");
      case InstrKind::Reduce:
      case InstrKind::Scan: break;
    }
    throw InternalError("flyback bug: a reduction has no value at one point");
  }

  const Kernel& kernel_;
  Dependence dependence_;
  const std::vector<std::span<std::byte>>& buffers_;
  const std::vector<std::int64_t>& symbols_;

  Point outer_;
  std::vector<Point> inner_points_;
  std::size_t inner_ = 0;
  std::vector<std::vector<Scalar>> values_;  // by instruction, then by inner point
  std::vector<PendingWrite> pending_;
};

}  // namespace

void interpret(const Kernel& kernel, const std::vector<std::span<std::byte>>& buffers,
               const std::vector<std::int64_t>& symbols) {
  verify(kernel);
  KernelInterpreter(kernel, buffers, symbols).run();
}

}  // namespace flyback
