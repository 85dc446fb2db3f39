#include "ir/builder.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <tuple>
#include <utility>

#include "ir/kernel_builder.h"
#include "ir/positions.h"
#include "support/error.h"

namespace flyback {
namespace {

// Keeps the search for a placement to constant time.
constexpr int kMaxViewChain = 8;

std::size_t hash_of(const Node& node) {
  std::size_t hash = 0;
  auto mix = [&](auto part) { hash = (std::rotl(hash, 23) ^ static_cast<std::size_t>(part)) * 0x9e3779b97f4a7c15; };
  mix(node.kind);
  mix(node.dtype);
  mix(node.op);
  mix(std::visit([](auto value) { return std::bit_cast<std::uint64_t>(value); }, node.value));
  for (NodeId operand : node.operands) mix(operand);
  for (const Expr& size : node.sizes) mix(size.hash());
  for (const Expr& coordinate : node.index) mix(coordinate.hash());
  return hash;
}

bool same(const Node& a, const Node& b) {
  auto fields = [](const Node& n) {
    return std::tie(n.kind, n.dtype, n.device, n.operands, n.sizes, n.index, n.strides, n.dims, n.op, n.reduction,
                    n.wraps, n.accumulates);
  };
  return fields(a) == fields(b) && same_bits(a.value, b.value);
}

Node make(NodeKind kind, DType dtype, Device device, Shape sizes) {
  Node node;
  node.kind = kind;
  node.dtype = dtype;
  node.device = device;
  node.sizes = std::move(sizes);
  return node;
}

Node in_buffer(NodeKind kind, const Buffer& buffer) {
  Node node = make(kind, buffer.dtype, buffer.device, buffer.layout.sizes);
  node.strides = buffer.layout.strides;
  return node;
}

std::vector<std::size_t> dims_above_1(const Shape& sizes) {
  std::vector<std::size_t> dims;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) dims.push_back(d);
  }
  return dims;
}

// The layout whose address is `place`, if that is linear in the coordinates.
std::optional<Layout> linear_layout(const Expr& place, const Shape& sizes) {
  Layout layout{sizes, std::vector<Expr>(sizes.size()), place.constant()};
  for (Term term : place.terms()) {
    auto axis = std::ranges::find(term.factors, AtomKind::Axis, &Atom::kind);
    Expr* sum = &layout.offset;
    if (axis != term.factors.end()) {
      sum = &layout.strides[static_cast<std::size_t>((*axis)->id)];
      term.factors.erase(axis);
    }
    Expr part = term.factors.empty() ? Expr(term.coefficient) : Expr::of(term);
    if (!part.is_size()) return std::nullopt;
    *sum += part;
  }
  if (!std::ranges::all_of(layout.strides, [](const Expr& stride) { return proves_le(0, stride); }))
    return std::nullopt;
  return layout;
}

}  // namespace

std::vector<Node> GraphBuilder::finish() && {
  return {std::make_move_iterator(nodes_.begin()), std::make_move_iterator(nodes_.end())};
}

NodeId GraphBuilder::append(Node node) {
  node.origin = origin_;
  nodes_.push_back(std::move(node));
  return next_id() - 1;
}

NodeId GraphBuilder::share(Node node) {
  if (node.kind != NodeKind::Store && node.kind != NodeKind::Constant && node.kind != NodeKind::CheckIndex &&
      is_empty(node.sizes)) {
    return constant(std::int64_t{0}, node.dtype, node.device, node.sizes);
  }
  const std::size_t hash = hash_of(node);
  for (auto [it, end] = shared_.equal_range(hash); it != end; ++it) {
    if (same((*this)[it->second], node)) return it->second;
  }
  shared_.emplace(hash, next_id());
  return append(std::move(node));
}

Node GraphBuilder::like(NodeKind kind, NodeId x) const {
  const Node& operand = (*this)[x];
  Node node = make(kind, operand.dtype, operand.device, operand.sizes);
  node.operands = {x};
  return node;
}

NodeId GraphBuilder::input(const Buffer& buffer) { return append(in_buffer(NodeKind::Input, buffer)); }

NodeId GraphBuilder::call(Call call, Device device, std::vector<NodeId> reads, bool is_fresh) {
  Node node = make(NodeKind::Call, DType::Other, device, {});
  std::ranges::sort(reads);
  reads.erase(std::unique(reads.begin(), reads.end()), reads.end());
  node.operands = std::move(reads);
  node.is_fresh = is_fresh;
  node.call = std::make_shared<const Call>(std::move(call));
  return append(std::move(node));
}

NodeId GraphBuilder::result(NodeId call, const Buffer& buffer, std::span<const NodeId> aliases) {
  Node node = in_buffer(NodeKind::Result, buffer);
  node.operands = {call};
  node.operands.insert(node.operands.end(), aliases.begin(), aliases.end());
  return append(std::move(node));
}

NodeId GraphBuilder::result_in_place(NodeId call, NodeId store) {
  Node node = (*this)[store];
  node.kind = NodeKind::Result;
  node.operands = {call, store};
  node.in_place = true;
  return append(std::move(node));
}

NodeId GraphBuilder::fresh_store(NodeId value, std::vector<Expr> strides) {
  Node node = like(NodeKind::Store, value);
  node.strides = std::move(strides);
  return append(std::move(node));
}

NodeId GraphBuilder::store(NodeId value, std::vector<Expr> strides) {
  Node node = like(NodeKind::Store, value);
  node.strides = std::move(strides);
  return share(std::move(node));
}

NodeId GraphBuilder::update(NodeId input, NodeId value) {
  Node node = like(NodeKind::Update, input);
  node.operands.push_back(value);
  return append(std::move(node));
}

NodeId GraphBuilder::constant(Scalar value, DType dtype, Device device, Shape sizes) {
  Node node = make(NodeKind::Constant, dtype, device, std::move(sizes));
  node.value = convert(value, dtype);
  return share(std::move(node));
}

NodeId GraphBuilder::undefined(DType dtype, Device device, Shape sizes) {
  return append(make(NodeKind::Undefined, dtype, device, std::move(sizes)));
}

NodeId GraphBuilder::index(Expr value, Device device, Shape sizes) {
  if (value.is_constant()) return constant(value.constant(), DType::Int64, device, std::move(sizes));
  Node node = make(NodeKind::Index, DType::Int64, device, std::move(sizes));
  node.index = {std::move(value)};
  return share(std::move(node));
}

NodeId GraphBuilder::random(const Draw& draw, DType dtype, Shape sizes, Expr position) {
  Node node = make(NodeKind::Random, dtype, Device::Cuda, std::move(sizes));
  node.index = {std::move(position)};
  node.draw = std::make_shared<const Draw>(draw);
  return append(std::move(node));
}

NodeId GraphBuilder::map(Op op, std::vector<NodeId> operands) {
  // Masks that positions alone settle, such as arange(n) >= 0, are common and cost a pass over memory.
  if (const Node& mask = (*this)[operands[0]]; op == Op::Where && mask.kind == NodeKind::Constant) {
    return operands[std::get<std::int64_t>(mask.value) != 0 ? 1 : 2];
  }
  Node node = like(NodeKind::Map, operands.back());
  if (info(op).gives_bool) node.dtype = DType::Bool;
  if (op == Op::Lt || op == Op::Le) {
    if (const auto settled = settled_comparison(*this, op, operands[0], operands[1])) {
      return constant(std::int64_t{*settled ? 1 : 0}, DType::Bool, node.device, node.sizes);
    }
  }
  node.op = op;
  node.operands = std::move(operands);
  return share(std::move(node));
}

NodeId GraphBuilder::cast(NodeId x, DType dtype) {
  const Node& operand = (*this)[x];
  if (operand.dtype == dtype) return x;
  // A float that does not fit an integer type converts as the device has it.
  if (operand.kind == NodeKind::Constant && !(is_float(operand.dtype) && is_integer(dtype)) && !is_float8(dtype)) {
    return constant(operand.value, dtype, operand.device, operand.sizes);
  }
  Node node = like(NodeKind::Cast, x);
  node.dtype = dtype;
  return share(std::move(node));
}

NodeId GraphBuilder::relax(NodeId x, DType dtype) {
  // A round trip through the half type is kept: it lets the scheduler hold the value in half the bytes.
  if ((*this)[x].dtype == dtype || (*this)[x].kind == NodeKind::Constant) return cast(x, dtype);
  Node node = like(NodeKind::Relax, x);
  node.dtype = dtype;
  return share(std::move(node));
}

NodeId GraphBuilder::select(Expr condition, NodeId if_not_negative, NodeId otherwise) {
  const Interval range = condition.range();
  if (range.low >= 0) return if_not_negative;
  if (range.high < 0) return otherwise;
  Node node = like(NodeKind::Select, if_not_negative);
  node.operands.push_back(otherwise);
  node.index = {std::move(condition)};
  return share(std::move(node));
}

NodeId GraphBuilder::check_index(NodeId x, Expr extent, bool wraps) {
  Node node = like(NodeKind::CheckIndex, x);
  node.index = {std::move(extent)};
  node.wraps = wraps;
  return share(std::move(node));
}

NodeId GraphBuilder::reduce(Reduction reduction, NodeId x, std::vector<int> dims) {
  Node node = like(NodeKind::Reduce, x);
  if (gives_position(reduction)) node.dtype = DType::Int64;
  std::ranges::sort(dims);
  std::erase_if(dims, [&](int dim) { return node.sizes[dim] == 1; });
  for (int dim : dims) node.sizes[dim] = 1;
  if (gives_position(reduction) && (dims.empty() || is_empty((*this)[x].sizes))) {
    return constant(std::int64_t{0}, node.dtype, node.device, node.sizes);
  }
  if (is_empty((*this)[x].sizes)) return constant(identity(reduction, node.dtype), node.dtype, node.device, node.sizes);
  if (dims.empty()) {
    // A sum starts from +0, which clears the sign of a lone -0.
    if (reduction != Reduction::Sum || !is_float(node.dtype)) return x;
    return map(Op::Add, {x, constant(0.0, node.dtype, node.device, node.sizes)});
  }
  node.reduction = reduction;
  node.dims = std::move(dims);
  return share(std::move(node));
}

NodeId GraphBuilder::scan(Reduction reduction, NodeId x, int dim) {
  if ((*this)[x].sizes[dim] == 1) return reduce(reduction, x, {dim});
  Node node = like(NodeKind::Scan, x);
  node.reduction = reduction;
  node.dims = {dim};
  return share(std::move(node));
}

NodeId GraphBuilder::view(NodeId x, Shape sizes, std::vector<Expr> at, std::span<const NodeId> checks) {
  const Node& operand = (*this)[x];
  FLYBACK_ASSERT(at.size() == operand.sizes.size(), "a view needs a coordinate for each dim of its operand");
  if (checks.empty()) {
    if (operand.kind == NodeKind::Constant) return constant(operand.value, operand.dtype, operand.device, sizes);
    if (sizes == operand.sizes && at == coordinates(sizes)) return x;
  }
  Node node = make(NodeKind::View, operand.dtype, operand.device, std::move(sizes));
  node.operands = {x};
  node.operands.insert(node.operands.end(), checks.begin(), checks.end());
  node.index = std::move(at);
  return share(std::move(node));
}

NodeId GraphBuilder::scatter(NodeId base, NodeId values, std::vector<Expr> at, std::span<const NodeId> checks,
                             bool accumulates, Reduction reduction) {
  if (is_empty((*this)[values].sizes)) return base;
  Node node = like(NodeKind::Scatter, base);
  node.operands.push_back(values);
  node.operands.insert(node.operands.end(), checks.begin(), checks.end());
  node.index = std::move(at);
  node.accumulates = accumulates;
  node.reduction = reduction;
  return share(std::move(node));
}

NodeId GraphBuilder::strided(NodeId memory, const Layout& layout) {
  if (layout.sizes == (*this)[memory].sizes && same_places(layout, (*this)[memory].layout())) return memory;
  Node node = like(NodeKind::Strided, memory);
  node.sizes = layout.sizes;
  node.index = {address(layout, coordinates(layout.sizes))};
  return share(std::move(node));
}

NodeId GraphBuilder::reshape(NodeId x, const Shape& sizes) {
  const Node& operand = (*this)[x];
  const Shape& from = operand.sizes;
  if (from == sizes) return x;
  if (is_empty(sizes) || is_empty(from)) return constant(std::int64_t{0}, operand.dtype, operand.device, sizes);

  const std::vector<Expr> axes = coordinates(sizes);
  std::vector<Expr> at(from.size());
  std::vector<std::size_t> old_dims = dims_above_1(from);
  std::vector<std::size_t> new_dims = dims_above_1(sizes);
  while (!old_dims.empty() && !new_dims.empty() && from[old_dims.back()] == sizes[new_dims.back()]) {
    at[old_dims.back()] = axes[new_dims.back()];
    old_dims.pop_back();
    new_dims.pop_back();
  }

  // Each round takes the shortest runs of old and new dims that provably hold as many elements, or else all the rest.
  for (std::size_t i = 0, j = 0; i < old_dims.size();) {
    const std::size_t first = i;
    Expr old_count = from[old_dims[i++]];
    Expr new_count = 1;
    Expr position = 0;
    while (old_count != new_count && (i < old_dims.size() || j < new_dims.size())) {
      if (i == old_dims.size() || (j < new_dims.size() && new_count.hint() <= old_count.hint())) {
        const std::size_t dim = new_dims[j++];
        new_count *= sizes[dim];
        position = position * sizes[dim] + axes[dim];
      } else {
        old_count *= from[old_dims[i++]];
      }
    }
    Expr stride = 1;
    for (std::size_t k = i; k-- > first;) {
      const std::size_t dim = old_dims[k];
      const Expr quotient = floor_div(position, stride);
      at[dim] = recombine(k == first ? quotient : mod(quotient, from[dim]));
      stride *= from[dim];
    }
  }
  return view(x, sizes, std::move(at));
}

NodeId GraphBuilder::permute(NodeId x, std::span<const int> order) {
  Shape sizes;
  std::vector<Expr> at(order.size());
  for (int dim : order) {
    const Expr& size = (*this)[x].sizes[dim];
    at[dim] = Expr::axis(static_cast<int>(sizes.size()), size);
    sizes.push_back(size);
  }
  return view(x, std::move(sizes), std::move(at));
}

NodeId GraphBuilder::broadcast(NodeId x, const Shape& sizes) {
  const Shape& from = (*this)[x].sizes;
  if (from == sizes) return x;
  FLYBACK_ASSERT(from.size() <= sizes.size(), "a broadcast cannot drop dims");
  std::vector<Expr> at(from.size());
  for (std::size_t d = 0; d < from.size(); ++d) {
    if (from[d] == 1) continue;
    const std::size_t to = d + sizes.size() - from.size();
    at[d] = Expr::axis(static_cast<int>(to), sizes[to]);
    // A size of another form is either equal or 1, and this serves both.
    if (from[d] != sizes[to] && !proves_le(2, from[d])) at[d] = min(at[d], from[d] - 1);
  }
  return view(x, sizes, std::move(at));
}

NodeId GraphBuilder::slice(NodeId x, int dim, const Expr& start, const Expr& length, const Expr& step) {
  Shape sizes = (*this)[x].sizes;
  sizes[dim] = length;
  std::vector<Expr> at = coordinates(sizes);
  at[dim] = start + at[dim] * step;
  return view(x, std::move(sizes), std::move(at));
}

NodeId GraphBuilder::on_device(NodeId scalar, Device device) {
  const Node& operand = (*this)[scalar];
  if (operand.device == device) return scalar;
  FLYBACK_ASSERT(operand.sizes.empty(), "only a 0-d value can be used from another device");
  if (operand.kind == NodeKind::Constant) return constant(operand.value, operand.dtype, device, {});
  Node node = like(NodeKind::View, scalar);
  node.device = device;
  return share(std::move(node));
}

std::optional<TensorRef> GraphBuilder::placement(NodeId x) const {
  const Node& value = (*this)[x];
  if (value.in_memory()) return TensorRef{x, value.layout()};

  std::vector<Expr> at = coordinates(value.sizes);
  auto follow = [&](const Expr& index) {
    return index.substitute([&](const Atom& leaf) -> std::optional<Expr> {
      if (leaf.kind != AtomKind::Axis) return std::nullopt;
      return at[static_cast<std::size_t>(leaf.id)];
    });
  };
  for (int step = 0; step < kMaxViewChain; ++step) {
    const Node& node = (*this)[x];
    if (node.device != value.device) break;
    if (node.in_memory() || node.kind == NodeKind::Strided) {
      const Expr place = node.in_memory() ? address(node.layout(), at) : follow(node.index[0]);
      std::optional<Layout> layout = linear_layout(recombine(place), value.sizes);
      if (!layout) break;
      return TensorRef{node.in_memory() ? x : node.operands[0], std::move(*layout)};
    }
    if (node.kind != NodeKind::View || node.operands.size() > 1) break;
    std::vector<Expr> inner;
    for (const Expr& index : node.index) inner.push_back(follow(index));
    at = std::move(inner);
    x = node.operands[0];
  }
  return std::nullopt;
}

}  // namespace flyback
