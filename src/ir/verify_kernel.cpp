#include <unordered_map>
#include <utility>

#include "ir/dependence.h"
#include "ir/loop.h"
#include "ir/verify_rules.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr std::size_t kMaxAxes = 64;

class KernelVerifier {
 public:
  explicit KernelVerifier(const Kernel& kernel) : kernel_(kernel) {}

  void run() {
    require(kernel_.device != Device::Other, "it is for neither the CPU nor a GPU");
    require(kernel_.axes.size() <= kMaxAxes, "it has more than 64 axes");
    each("axis i", kernel_.axes,
         [&](const Axis& axis) { require(is_extent(axis.extent), "the extent is not a size"); });
    each("instruction v", kernel_.body, [&](const Instr& instr) {
      check_instr(instr);
      ++defined_;
    });
    each("write ", kernel_.writes, [&](const Write& write) { check_write(write); });

    const Dependence dependence(kernel_);
    each("instruction v", kernel_.body, [&](const Instr& instr) { check_read_of_written(instr); });
    each("write ", kernel_.writes, [&](const Write& write) { check_points(write, dependence); });
  }

 private:
  struct BufferUse {
    DType storage = DType::Other;
    bool is_read = false;
    std::vector<Expr> written_at;
  };

  template <class Item, class Check>
  void each(const char* place, const std::vector<Item>& items, Check check) {
    place_ = place;
    for (id_ = 0; id_ < items.size(); ++id_) check(items[id_]);
  }

  void require(bool holds, const char* fault) const {
    if (holds) [[likely]] {
      return;
    }
    throw InternalError(concat("flyback bug: illegal ", place_ == nullptr ? "kernel" : concat(place_, id_), ": ", fault,
                               '\n', kernel_));
  }
  void require_no(const char* fault) const { require(fault == nullptr, fault); }

  [[nodiscard]] const Instr& earlier(int id) const {
    require(id >= 0 && id < defined_, "a value does not come before its user");
    return kernel_.body[static_cast<std::size_t>(id)];
  }

  void check_index(const Expr& index) const {
    if (index.is_size()) return;
    index.for_each_atom([this](const Atom& atom) {
      if (atom.kind == AtomKind::Axis) {
        const auto id = static_cast<std::size_t>(atom.id);
        require(id < kernel_.axes.size(), "an axis is not one of the kernel's");
        require(same_size(atom.left, kernel_.axes[id].extent), "an axis has the wrong extent");
      } else if (atom.kind == AtomKind::Loaded) {
        const Instr& check = earlier(atom.id);
        require(check.kind == InstrKind::CheckIndex, "a loaded index is not a check_index");
        require(same_size(atom.left, check.index), "a loaded index has the wrong extent");
      }
    });
  }

  BufferUse& use(int buffer, DType storage, DType type) {
    require(buffer >= 0, "it names no buffer");
    require(compute_type(storage) == type, "the storage type does not match the value's");
    BufferUse& found = buffers_[buffer];
    require(found.storage == DType::Other || found.storage == storage, "a buffer has two storage types");
    found.storage = storage;
    return found;
  }

  static int arity(const Instr& instr) {
    if (instr.kind == InstrKind::Apply) return info(instr.op).arity;
    return instr.kind <= InstrKind::Load ? 0 : 1;
  }

  void check_instr(const Instr& instr) {
    require(instr.type != DType::Other && compute_type(instr.type) == instr.type, "the type is not a compute type");
    require(std::cmp_equal(instr.operands.size(), arity(instr)), "the number of operands is wrong");
    const auto type_of = [&](int k) { return earlier(instr.operands[static_cast<std::size_t>(k)]).type; };
    const DType operand = instr.operands.empty() ? DType::Other : type_of(0);
    check_index(instr.index);
    for (const Expr& condition : instr.guard) check_index(condition);
    require(instr.guard.empty() || instr.kind == InstrKind::Load || instr.kind == InstrKind::CheckIndex ||
                instr.kind == InstrKind::CheckDivisor,
            "only loads and checks have guards");

    switch (instr.kind) {
      case InstrKind::Constant:
        return require(is_representable(instr.value, instr.type), "the value is not one of its type");
      case InstrKind::Index: return require(instr.type == DType::Int64, "the result has the wrong type");
      case InstrKind::Test: return require(instr.type == DType::Bool, "the result has the wrong type");
      case InstrKind::Random:
        require(kernel_.device == Device::Cuda, "only GPU kernels draw");
        return require_no(draw_fault(instr.draw.get(), instr.type));
      case InstrKind::Supplied:
        return require(compute_type(instr.storage) == instr.type, "the storage type does not match the value's");
      case InstrKind::Load: use(instr.buffer, instr.storage, instr.type).is_read = true; return;
      case InstrKind::Apply: return require_no(op_type_fault(instr.op, instr.type, type_of));
      case InstrKind::Convert: return;
      case InstrKind::Round:
        require(operand == instr.type, "the result has the wrong type");
        return require(compute_type(instr.storage) == instr.type && instr.storage != instr.type,
                       "the storage type is not a narrower form of the value's");
      case InstrKind::CheckIndex:
        require(operand == DType::Int64 && instr.type == DType::Int64, "an index is not i64");
        return require(is_extent(instr.index), "the extent is not a size");
      case InstrKind::CheckDivisor:
        require(kernel_.device == Device::Cpu, "only CPU kernels check divisors");
        return require(is_integer(operand) && instr.type == operand, "the divisor and result are not one integer type");
      case InstrKind::Reduce:
      case InstrKind::Scan: return check_reduction(instr, operand);
    }
  }

  void check_reduction(const Instr& instr, DType operand) {
    const bool scans = instr.kind == InstrKind::Scan;
    require_no(reduction_type_fault(instr.reduction, scans, instr.type, operand));
    require(!scans || std::ranges::count(kernel_.axes, true, &Axis::reduced) == 1, "a scan needs one reduced axis");
    require(!has_scan_ && !(scans && has_reduce_), "a scan shares its kernel with another scan or a reduction");
    (scans ? has_scan_ : has_reduce_) = true;
  }

  void check_write(const Write& write) {
    check_index(write.index);
    use(write.buffer, write.storage, earlier(write.value).type).written_at.push_back(write.index);
    if (write.accumulates) require_no(accumulation_fault(write.reduction, write.storage));
  }

  void check_read_of_written(const Instr& instr) const {
    if (instr.kind != InstrKind::Load) return;
    const std::vector<Expr>& places = buffers_.at(instr.buffer).written_at;
    require(places.empty() || std::ranges::find(places, instr.index) != places.end(),
            "a buffer is read at another index than it is written");
  }

  void check_points(const Write& write, const Dependence& dependence) const {
    const bool in_pass = dependence.varies_in_pass(write);
    require(in_pass || !dependence.varies_in_pass(write.value) || kernel_.points(true) == 1,
            "the value depends on a reduced axis and the index does not");
    require(!in_pass || !buffers_.at(write.buffer).is_read || dependence.depth(write) == dependence.passes() - 1,
            "a buffer that is read is written before the last pass");

    bool may_repeat = write.accumulates || write.pieces > 0;
    write.index.for_each_atom([&](const Atom& atom) { may_repeat |= atom.kind == AtomKind::Loaded; });
    const auto counts = [&](const Axis& axis) { return in_pass || !axis.reduced; };
    const auto is_empty = [&](const Axis& axis) { return counts(axis) && axis.extent == 0; };
    if (may_repeat || std::ranges::any_of(kernel_.axes, is_empty)) return;
    const AxisSet mentioned = dependence.axes(write.index);
    for (int id = 0; const Axis& axis : kernel_.axes) {
      require((mentioned & axis_bit(id++)) != 0 || !counts(axis) || axis.extent.range().low < 2,
              "the index leaves out an axis, and so names one place twice");
    }
  }

  const Kernel& kernel_;
  std::unordered_map<int, BufferUse> buffers_;
  int defined_ = 0;  // the instructions that may be used so far
  bool has_scan_ = false;
  bool has_reduce_ = false;
  const char* place_ = nullptr;
  std::size_t id_ = 0;
};

}  // namespace

void verify(const Kernel& kernel) { KernelVerifier(kernel).run(); }

}  // namespace flyback
