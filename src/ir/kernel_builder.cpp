#include "ir/kernel_builder.h"

#include <algorithm>
#include <bit>

#include "ir/dependence.h"

namespace flyback {
namespace {

std::size_t hash_of(const Instr& instr) {
  std::size_t hash = instr.index.hash() + std::visit([](auto v) { return std::bit_cast<std::size_t>(v); }, instr.value);
  for (const int part : {static_cast<int>(instr.kind), static_cast<int>(instr.op), instr.buffer})
    hash = hash * 131 + part;
  for (const int operand : instr.operands) hash = hash * 8191 + operand;
  return hash;
}

bool same(const Instr& a, const Instr& b) {
  const auto fields = [](const Instr& i) {
    return std::tie(i.kind, i.type, i.operands, i.op, i.reduction, i.storage, i.buffer, i.wraps, i.index, i.guard);
  };
  return fields(a) == fields(b) && same_bits(a.value, b.value) && same_draw(a.draw.get(), b.draw.get());
}

Instr make(InstrKind kind, DType type, std::vector<int> operands = {}) {
  Instr instr;
  instr.kind = kind;
  instr.type = type;
  instr.operands = std::move(operands);
  return instr;
}

// Rewrites an instruction or write of one kernel for another, in which instruction K has become moved[K].
class Translation {
 public:
  Translation(const std::vector<int>& moved, Expr::Substitution leaves) : moved_(moved), leaves_(std::move(leaves)) {}

  void operator()(Instr& instr) const {
    for (int& operand : instr.operands) operand = moved_[operand];
    translate(instr.index);
    for (Expr& condition : instr.guard) translate(condition);
  }
  void operator()(Write& write) const {
    write.value = moved_[write.value];
    translate(write.index);
  }

 private:
  void translate(Expr& index) const {
    if (index.is_constant()) return;
    index = recombine(index.substitute([&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != AtomKind::Loaded) return leaves_ ? leaves_(atom) : std::nullopt;
      return Expr::loaded(moved_[atom.id], leaves_ ? atom.left.substitute(leaves_) : atom.left);
    }));
  }

  const std::vector<int>& moved_;
  Expr::Substitution leaves_;
};

}  // namespace

KernelBuilder::KernelBuilder(Device device, std::vector<Axis> axes) : kernel_{device, std::move(axes), {}, {}} {}

int KernelBuilder::add(Instr instr) {
  std::erase_if(instr.guard, [](const Expr& condition) { return proves_le(0, condition); });
  const std::size_t hash = hash_of(instr);
  for (auto [it, end] = by_hash_.equal_range(hash); it != end; ++it) {
    if (same(kernel_.body[it->second], instr)) return it->second;
  }
  const int id = static_cast<int>(kernel_.body.size());
  kernel_.body.push_back(std::move(instr));
  by_hash_.emplace(hash, id);
  return id;
}

int KernelBuilder::constant(Scalar value, DType type) {
  Instr instr = make(InstrKind::Constant, type);
  instr.value = flyback::convert(value, type);
  return add(std::move(instr));
}

int KernelBuilder::test(const Expr& index) {
  Instr instr = make(InstrKind::Test, DType::Bool);
  instr.index = index;
  return add(std::move(instr));
}

int KernelBuilder::supplied(int number, DType storage) {
  Instr instr = make(InstrKind::Supplied, compute_type(storage));
  instr.storage = storage;
  instr.value = std::int64_t{number};
  // The index only shows that it varies along every axis.
  for (int axis = 0; axis < std::ssize(kernel_.axes); ++axis) instr.index += kernel_.axis(axis);
  return add(std::move(instr));
}

int KernelBuilder::load(int buffer, DType storage, const Expr& index, std::vector<Expr> guard) {
  Instr instr = make(InstrKind::Load, compute_type(storage));
  instr.buffer = buffer;
  instr.storage = storage;
  instr.index = index;
  instr.guard = std::move(guard);
  return add(std::move(instr));
}

int KernelBuilder::apply(Op op, std::vector<int> operands) {
  const DType type = info(op).gives_bool ? DType::Bool : kernel_.body[operands.back()].type;
  Instr instr = make(InstrKind::Apply, type, std::move(operands));
  instr.op = op;
  return add(std::move(instr));
}

int KernelBuilder::convert(int value, DType type) {
  return kernel_.body[value].type == type ? value : add(make(InstrKind::Convert, type, {value}));
}

bool KernelBuilder::holds_exactly(int value, DType storage) const {
  const Instr& instr = kernel_.body[value];
  if (instr.kind == InstrKind::Constant)
    return !is_float8(storage) && same_bits(flyback::convert(instr.value, storage), instr.value);
  return instr.storage == storage;  // of a Load, a Round or a Supplied
}

int KernelBuilder::round(int value, DType storage) {
  if (storage == compute_type(storage) || holds_exactly(value, storage)) return value;
  Instr instr = make(InstrKind::Round, compute_type(storage), {value});
  instr.storage = storage;
  return add(std::move(instr));
}

int KernelBuilder::check_index(int value, const Expr& extent, bool wraps, std::vector<Expr> guard) {
  Instr instr = make(InstrKind::CheckIndex, DType::Int64, {value});
  instr.index = extent;
  instr.wraps = wraps;
  instr.guard = std::move(guard);
  return add(std::move(instr));
}

int KernelBuilder::reduce(Reduction reduction, int value, const Expr& position) {
  Instr instr = make(InstrKind::Reduce, gives_position(reduction) ? DType::Int64 : kernel_.body[value].type, {value});
  instr.reduction = reduction;
  if (gives_position(reduction)) instr.index = position;
  return add(std::move(instr));
}

void KernelBuilder::append(const Kernel& other, const Expr::Substitution& leaves, const Edit& edit) {
  std::vector<int> moved;
  moved.reserve(other.body.size());
  const Translation translate(moved, leaves);
  for (Instr instr : other.body) {
    translate(instr);
    if (const auto replacement = edit ? edit(instr) : std::nullopt) {
      moved.push_back(*replacement);
    } else {
      moved.push_back(instr.kind == InstrKind::Round ? round(instr.operands[0], instr.storage) : add(std::move(instr)));
    }
  }
  for (Write copy : other.writes) {
    translate(copy);
    write(std::move(copy));
  }
}

Kernel KernelBuilder::finish() && {
  drop_unused_instructions(kernel_);
  return std::move(kernel_);
}

Expr::Substitution replace_axes(std::vector<Expr> coordinates) {
  return [at = std::move(coordinates)](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != AtomKind::Axis) return std::nullopt;
    return at[atom.id];
  };
}

Kernel reindex(const Kernel& kernel, std::vector<Axis> axes, std::vector<Expr> coordinates) {
  KernelBuilder builder(kernel.device, std::move(axes));
  builder.append(kernel, replace_axes(std::move(coordinates)));
  return std::move(builder).finish();
}

void drop_unused_instructions(Kernel& kernel) {
  std::vector<bool> needed(kernel.body.size());
  for (const Write& write : kernel.writes) {
    for (const int input : inputs_of(write)) needed[input] = true;
  }
  for (std::size_t i = kernel.body.size(); i-- > 0;) {
    if (!needed[i]) continue;
    for (const int input : inputs_of(kernel.body[i])) needed[input] = true;
  }
  if (std::find(needed.begin(), needed.end(), false) == needed.end()) return;
  std::vector<int> moved(kernel.body.size(), -1);
  const Translation translate(moved, {});
  std::vector<Instr> kept;
  for (std::size_t i = 0; i < kernel.body.size(); ++i) {
    if (!needed[i]) continue;
    moved[i] = static_cast<int>(kept.size());
    translate(kept.emplace_back(std::move(kernel.body[i])));
  }
  kernel.body = std::move(kept);
  for (Write& write : kernel.writes) translate(write);
}

void for_each_index(const Kernel& kernel, const std::function<void(const Expr&)>& visit) {
  for (const Instr& instr : kernel.body) {
    if (instr.index != 0) visit(instr.index);
    for (const Expr& condition : instr.guard) visit(condition);
  }
  for (const Write& write : kernel.writes) visit(write.index);
}

}  // namespace flyback
