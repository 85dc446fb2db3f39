// Attention that is not left to PyTorch, because it is small or in a bundle: one fused kernel for half types on a GPU,
// and otherwise two products around a softmax.
#include "ops/attention.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <utility>

#include "ir/kernel_builder.h"
#include "ir/positions.h"
#include "ops/matmul.h"
#include "ops/table.h"
#include "ops/tma_operands.h"

namespace flyback {
namespace {

// Positions in the schema of flyback::attention, and but for the last in a fused kernel's call.
enum Position : std::uint8_t { kQuery, kKey, kValue, kMask, kIsCausal, kScale };

constexpr std::string_view kWholeOp = "flyback.attention.default";
constexpr std::string_view kFusedOp = "flyback.fused_attention";
constexpr std::string_view kHopperOp = "flyback.hopper_attention";
constexpr std::string_view kCudnnOp = "aten._scaled_dot_product_cudnn_attention.default";
constexpr std::int64_t kRowMultiple = 8;  // half-precision elements in 16 bytes
constexpr std::int64_t kLongestRow = 128;
constexpr std::array<int, 4> kHeadsWithinRows{0, 2, 1, 3};

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// How far the searches below go into what an operand is made from.
constexpr int kDeepestSearch = 12;
// A view this many times smaller than what it shows is stored alone.
constexpr std::int64_t kSmallViewRatio = 4;

// A value as one view of what lies beneath all of its views.
struct Viewed {
  explicit Viewed(Value x) : base(x), sizes(x.sizes()), at(coordinates(sizes)) {
    for (int depth = 0; depth < kDeepestSearch; ++depth) {
      const Node& node = base.node();
      if (node.kind == NodeKind::Select && proves_le(0, node.index[0].substitute(replace_axes(at)))) {
        base = base.with(node.operands[0]);  // padding that the view leaves off again
        continue;
      }
      if (node.kind != NodeKind::View || node.operands.size() > 1) break;
      const Value beneath = base.with(node.operands[0]);
      if (beneath.node().device != node.device) break;
      std::vector<Expr> inner;
      for (const Expr& index : node.index) inner.push_back(recombine(index.substitute(replace_axes(at))));
      at = std::move(inner);
      base = beneath;
    }
  }

  [[nodiscard]] Value over(Value other) const { return view(other, sizes, at); }
  [[nodiscard]] Value whole() const { return over(base); }

  Value base;
  Shape sizes;
  std::vector<Expr> at;
};

// Finds the dims that a value may vary along. It is certain to repeat along the others.
class Variation {
 public:
  using DimSet = std::bitset<64>;

  static DimSet of(Value x) { return Variation().find(Viewed(x).whole(), 0); }

 private:
  static DimSet axes_in(const Expr& index) {
    DimSet dims;
    index.for_each_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Axis) dims.set(atom.id);
    });
    return dims;
  }

  DimSet find(Value x, int depth) {
    if (const auto known = known_.find(x.id()); known != known_.end()) return known->second;
    const DimSet dims = depth < kDeepestSearch ? derive(x, depth + 1) : ~DimSet();
    return known_[x.id()] = dims;
  }

  DimSet derive(Value x, int depth) {
    const Node& node = x.node();
    DimSet dims;
    switch (node.kind) {
      case NodeKind::Input:
      case NodeKind::Result:
      case NodeKind::Store: return axes_in(address(node.layout(), coordinates(node.sizes)));
      case NodeKind::Index:
      case NodeKind::Strided: return axes_in(node.index[0]);
      case NodeKind::View: {
        const DimSet beneath = find(x.with(node.operands[0]), depth);
        for (std::size_t d = 0; d < node.index.size(); ++d) {
          if (beneath[d]) dims |= axes_in(node.index[d]);
        }
        for (const NodeId check : std::span(node.operands).subspan(1)) dims |= find(x.with(check), depth);
        return dims;
      }
      case NodeKind::Select: dims = axes_in(node.index[0]); [[fallthrough]];
      case NodeKind::Constant:
      case NodeKind::Map:
      case NodeKind::Cast:
      case NodeKind::Relax:
      case NodeKind::CheckIndex:
        for (const NodeId operand : node.operands) dims |= find(x.with(operand), depth);
        return dims;
      default: return ~dims;
    }
  }

  std::unordered_map<NodeId, DimSet> known_;
};

Value narrowed(Value x, int dim, const Expr& length, const Expr& step = 1) {
  return x.with(x.builder().slice(x.id(), dim, 0, length, step));
}

// With size 1 in each of the first `dims` dims that `x` only repeats along.
Value without_repeats(Value x, int dims) {
  const Variation::DimSet varies = Variation::of(x);
  Shape sizes = x.sizes();
  for (int dim = 0; dim < dims; ++dim) {
    if (!varies[dim]) sizes[dim] = 1;
  }
  return Viewed(view(x, sizes, coordinates(sizes))).whole();
}

Value stored(Value x) { return x.with(x.builder().store(x.id(), contiguous_strides(x.sizes()))); }

TensorRef place_alone(Value x) {
  const Value copy = stored(x);
  return {copy.id(), copy.node().layout()};
}

// Repeats the dims of size 1 as far as `sizes` asks.
TensorRef stretched(TensorRef tensor, const Shape& sizes) {
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (tensor.layout.sizes[d] == 1) tensor.layout.strides[d] = 0;
  }
  tensor.layout.sizes = sizes;
  return tensor;
}

Value read(const Site& s, const TensorRef& tensor) {
  return {s.builder(), s.builder().strided(tensor.buffer, tensor.layout)};
}

// Each is [batch, heads, rows, columns]. A head of the key and the value serves `group` of the query's.
struct Operands {
  Value query;
  Value key;
  Value value;
  std::optional<TensorRef> mask;
  Expr group;
  bool is_causal;
};

Expr heads_of(const Shape& sizes) { return sizes.size() > 2 ? sizes[sizes.size() - 3] : 1; }

Value with_four_dims(const Site& s, Value x, const Expr& heads, const Expr& rows, const Expr& columns) {
  Shape sizes(s.shape().begin(), s.shape().end() - std::min<std::ptrdiff_t>(std::ssize(s.shape()), 3));
  const Expr batch = product(sizes);
  sizes.insert(sizes.end(), {heads, rows, columns});
  return reshape(broadcast(x, sizes), {batch, heads, rows, columns});
}

Value with_heads(Value x, const Expr& heads) {
  if (x.size(1) == heads) return x;
  const Shape sizes{x.size(0), heads, x.size(2), x.size(3)};
  std::vector<Expr> at = coordinates(sizes);
  at[1] = x.size(1) == 1 ? 0 : floor_div(at[1], floor_div(heads, x.size(1)));
  return view(x, sizes, std::move(at));
}

// Models often group their queries by hand, with a copy of each head of keys and values for every query's.
void undo_repeated_heads(Operands& x) {
  if (!x.key.size(1).is_constant()) return;
  const std::int64_t heads = x.key.size(1).constant();
  for (std::int64_t run = heads; run > 1; --run) {
    const auto repeats = [&](Value tensor) {
      return !Variation::of(reshape(tensor, {tensor.size(0), heads / run, run, tensor.size(2), tensor.size(3)}))[2];
    };
    if (heads % run != 0 || !repeats(x.key) || !repeats(x.value)) continue;
    x.key = narrowed(x.key, 1, heads / run, run);
    x.value = narrowed(x.value, 1, heads / run, run);
    x.group *= run;
    return;
  }
}

bool is_all(Value x, double value) {
  const Node& node = Viewed(x).base.node();
  return node.kind == NodeKind::Constant &&
         std::visit([&](auto number) { return static_cast<double>(number) == value; }, node.value);
}

bool fits_fused_kernel(const Site& s) {
  return s.on_gpu() && is_half(s.dtype()) && is_fused_row(s.meta(kQuery).layout.sizes.back()) &&
         is_fused_row(s.shape().back());
}

enum class Masking : std::uint8_t { None, Causal, ByTensor };

// Models that are traced often spell out a mask that the positions alone settle.
Masking masking_of(const Site& s) {
  if (!s.has(kMask)) return Masking::None;
  // For cuDNN, PyTorch turns False into the lowest float16. Anywhere else, scores may well differ by more than that.
  const double hides = s.tensors().aten().nodes[s.builder().origin()].op == kCudnnOp ? -65504 : -1e30;
  const auto keeps = [&](double added) {
    return added == 0 || added <= hides ? std::optional(added == 0) : std::nullopt;
  };
  const Shape& key = s.meta(kKey).layout.sizes;
  Shape scores = s.shape();
  scores.back() = key[key.size() - 2];
  const std::optional<Expr> margin = margin_of(s.builder(), broadcast(s.tensor(kMask), scores).id(), keeps);
  if (margin && proves_le(0, *margin)) return Masking::None;
  // Only a fused kernel skips what is hidden. Elsewhere the mask stays, and with it any NaN that it hides.
  const std::vector<Expr> at = coordinates(scores);
  return fits_fused_kernel(s) && margin == at[at.size() - 2] - at.back() ? Masking::Causal : Masking::ByTensor;
}

// PyTorch turns a mask of bools into one of 0 and -inf, which is all that its kernels take.
Value before_conversion(Value mask) {
  const Viewed viewed(mask);
  Value made = viewed.base;
  if (made.node().kind == NodeKind::Relax) made = made.with(made.node().operands[0]);
  const Node& node = made.node();
  if (node.kind != NodeKind::Map || node.op != Op::Where) return mask;
  const bool converts = is_all(made.with(node.operands[1]), 0) && is_all(made.with(node.operands[2]), -kInfinity);
  return converts ? viewed.over(made.with(node.operands[0])) : mask;
}

// A mask that the graph computes is stored once for all the layers that share it, and no larger than it has to be.
TensorRef place_mask(Value mask) {
  const Value distinct = without_repeats(mask, mask.rank());
  const std::optional<TensorRef> found = mask.builder().placement(distinct.id());
  return stretched(found ? *found : place_alone(distinct), mask.sizes());
}

Operands read_operands(const Site& s) {
  const Value query = s.tensor(kQuery);
  const Value key = s.tensor(kKey);
  const Value value = s.tensor(kValue);
  require(query.rank() >= 2 && key.rank() >= 2 && value.rank() >= 2, "an operand has fewer than two dims");
  require(is_float(s.dtype()) && query.dtype() == s.dtype() && key.dtype() == s.dtype() && value.dtype() == s.dtype(),
          "it is not of one float dtype");
  const Expr heads = heads_of(s.shape());
  const Expr& queries = query.size(query.rank() - 2);
  const Expr& keys = key.size(key.rank() - 2);
  const Expr& depth = query.sizes().back();

  Operands x{with_four_dims(s, query, heads, queries, depth),
             with_four_dims(s, key, heads_of(key.sizes()), keys, depth),
             with_four_dims(s, value, heads_of(value.sizes()), keys, value.sizes().back()),
             std::nullopt,
             1,
             s.flag(kIsCausal)};
  if (x.key.size(1) != x.value.size(1)) {
    x.key = with_heads(x.key, heads);
    x.value = with_heads(x.value, heads);
  }
  if (x.key.size(1) != heads) x.group = floor_div(heads, x.key.size(1));
  if (keys == 0) return x;
  undo_repeated_heads(x);
  const Masking masking = masking_of(s);
  x.is_causal |= masking == Masking::Causal;
  if (masking != Masking::ByTensor) return x;
  const Value mask = before_conversion(s.tensor(kMask));
  require(mask.dtype() == DType::Bool || is_float(mask.dtype()), "its mask holds integers");
  x.mask = place_mask(with_four_dims(s, mask, heads, queries, keys));
  return x;
}

double default_scale(std::int64_t depth) { return 1 / std::sqrt(static_cast<double>(depth)); }

Value scaled_and_masked(const Site& s, const Operands& x, Value scores) {
  const Expr& depth = x.query.size(3);
  if (s.has(kScale)) {
    scores = scores * s.number(kScale);
  } else if (depth != 0) {
    scores = scores * (depth.is_constant() ? default_scale(depth.constant()) : 1 / sqrt(number(scores, depth)));
  }
  if (x.mask) {
    const Value mask = narrowed(read(s, *x.mask), 3, scores.size(3));
    // Eager adds a bool mask too, so a NaN that it hides stays.
    const bool is_bool = mask.dtype() == DType::Bool;
    scores = scores + (is_bool ? where(mask, full(scores, 0, {}), -kInfinity) : cast(mask, scores.dtype()));
  }
  if (!x.is_causal) return scores;
  const std::vector<Expr> at = coordinates(scores.sizes());
  return where(s.index(at[3] - at[2], scores.sizes()) <= 0, scores, -kInfinity);
}

// A matrix for each head of keys, in memory. The heads of queries that share one follow each other as its rows.
Value as_matrices(const Site& s, const Operands& x, Value tensor, const Expr& group) {
  const Shape sizes{tensor.size(0) * x.key.size(1), group * tensor.size(2), tensor.size(3)};
  const std::optional<TensorRef> found = place_beneath(reshape(tensor, sizes));
  if (found && (found->layout.strides[1] == 1 || found->layout.strides[2] == 1)) return read(s, *found);
  return read(s, {stored(tensor).id(), {sizes, contiguous_strides(sizes), 0}});
}

// `a` has the query's heads and `b` the key's.
Value product_by_library(const Site& s, const Operands& x, Value a, Value b, bool transposes_b) {
  const Value left = as_matrices(s, x, a, x.group);
  const Value right = as_matrices(s, x, b, 1);
  const Value result = matrix_product(s, left, transposes_b ? permute(right, {0, 2, 1}) : right);
  const Shape sizes{a.size(0), a.size(1), a.size(2), result.size(2)};
  return read(s, {(result.node().in_memory() ? result : stored(result)).id(), {sizes, contiguous_strides(sizes), 0}});
}

Value product_by_reduction(Value a, Value b, bool transposes_b) {
  b = with_heads(transposes_b ? permute(b, {0, 1, 3, 2}) : b, a.size(1));
  const Value left = reshape(a, {a.size(0), a.size(1), a.size(2), a.size(3), 1});
  const Value right = reshape(b, {b.size(0), b.size(1), 1, b.size(2), b.size(3)});
  return reshape(sum(left * right, {3}), {a.size(0), a.size(1), a.size(2), b.size(3)});
}

Value attend_in_steps(const Site& s, Operands x) {
  const Expr queries = x.query.size(2);
  if (x.is_causal) {
    const Expr seen = min(x.key.size(2), queries);
    x.key = narrowed(x.key, 2, seen);
    x.value = narrowed(x.value, 2, seen);
  }
  const auto multiply = [&](Value a, Value b, bool transposes_b) {
    const DType dtype = math_type(s.dtype());
    // One row reads each element of `b` once, so a reduction serves as well as the library, and needs no copy.
    if (queries == 1 || !proves_le(1, a.size(3))) return product_by_reduction(widen(a), widen(b), transposes_b);
    return product_by_library(s, x, cast(a, dtype), cast(b, dtype), transposes_b);
  };
  const Value scores = scaled_and_masked(s, x, multiply(x.query, x.key, true));
  const Value top = reduce(Reduction::Max, scores, {3});
  const Value weights = exp(scores - where(eq(top, -kInfinity), 0, top));
  // Dividing last saves a pass over the scores, and joins the kernel that puts the heads side by side.
  const Value total = sum(weights, {3});
  return where(eq(total, 0), 0, multiply(weights, x.value, false) * (1 / total));
}

TensorRef place_aligned_rows(Value x) {
  const Value distinct = without_repeats(x, 3);
  if (const std::optional<TensorRef> found = place_beneath(distinct)) {
    TensorRef tensor = stretched(*found, x.sizes());
    const auto is_aligned = [](const Expr& elements) { return elements == 0 || is_multiple(elements, kRowMultiple); };
    const Layout& layout = tensor.layout;
    if (layout.strides[3] == 1 && is_aligned(layout.offset) &&
        std::ranges::all_of(std::span(layout.strides).first(3), is_aligned)) {
      return tensor;
    }
  }
  return stretched(place_alone(distinct), x.sizes());
}

// A model goes on to put the heads side by side, unless the result leaves the graph as it is.
std::vector<Expr> result_strides(const Site& s, const Shape& sizes) {
  const auto is_result = [&](const Argument& output) {
    const auto* ref = std::get_if<ValueRef>(&output.value);
    return ref != nullptr && ref->value == s.node().results[0];
  };
  const bool stays_contiguous = std::ranges::any_of(s.tensors().aten().outputs, is_result) &&
                                same_places(s.result().layout, {s.shape(), contiguous_strides(s.shape()), 0});
  return stays_contiguous ? contiguous_strides(sizes) : dense_strides(sizes, kHeadsWithinRows);
}

// Typical sizes, where a tile has up to 16 of the rows that share a head of keys.
struct Work {
  Work(const Shape& query, const Shape& key, const Expr& width) {
    const auto size = [](const Expr& x) { return static_cast<double>(std::max<std::int64_t>(x.hint(), 1)); };
    tiles_of_head = std::ceil(size(query[1]) / size(key[1]) * size(query[2]) / kTileRows);
    keys = size(key[2]);
    products = size(query[0]) * size(key[1]) * tiles_of_head * kTileRows * keys * (size(key[3]) + size(width));
  }

  // A call into PyTorch costs the host 20 to 40 us and ends a replayed run of launches. The library's quicker
  // arithmetic makes up for that beyond about 10 us of work, or where one block of ours would walk through many keys.
  [[nodiscard]] bool is_small() const {
    constexpr double kMostProducts = 1 << 29;
    constexpr double kMostKeys = 2048;
    constexpr double kMostKeysOfOneTile = 16384;  // which a cluster shares out
    return keys <= (is_decoding() ? kMostKeysOfOneTile : kMostKeys) && products <= kMostProducts;
  }
  [[nodiscard]] bool is_decoding() const { return tiles_of_head == 1; }

  static constexpr double kTileRows = 16;
  double tiles_of_head;
  double keys;
  double products;  // multiply-adds
};

bool takes_hopper(const Site& s, const Operands& x) {
  const Templates templates = s.tensors().templates();
  const Work work(x.query.sizes(), x.key.sizes(), x.value.size(3));
  if (templates == Templates::Never || !proves_le(1, x.key.size(2))) return false;
  return s.node().results.size() > 1 || (!work.is_decoding() && (templates == Templates::Always || !work.is_small()));
}

// A second result is the log of each row's sum, and any after that only matter with dropout.
Values attend_in_one_kernel(const Site& s, const Operands& x) {
  require(!s.has(kScale) || s.is_number(kScale), "its scale is symbolic");
  const bool on_hopper = takes_hopper(s, x);
  HostCall call{s.builder().origin(), std::string(on_hopper ? kHopperOp : kFusedOp), true, {}, {}};
  for (const Value tensor : {x.query, x.key, x.value}) {
    const TensorRef rows = place_aligned_rows(tensor);
    call.operands.emplace_back(on_hopper ? place_for_tma(s, tensor, rows, 3) : rows);
  }
  call.operands.push_back(x.mask ? Operand(*x.mask) : Operand());
  call.operands.emplace_back(Expr(x.is_causal ? 1 : 0));

  const Shape sizes{x.query.size(0), x.query.size(1), x.query.size(2), x.value.size(3)};
  const std::size_t count = s.node().results.size();
  Values results = call_attention(s, std::move(call), {sizes, result_strides(s, sizes), 0}, {count > 1});
  results.resize(count);
  for (std::size_t k = 0; k < count; ++k) results[k] = k < 2 ? reshape(results[k], s.shape(k)) : s.zeros(k);
  return results;
}

Values attention(const Site& s) {
  const Operands x = read_operands(s);
  if (x.key.size(2) == 0) return {s.zeros()};
  return fits_fused_kernel(s) ? attend_in_one_kernel(s, x) : Values{reshape(attend_in_steps(s, x), s.shape())};
}

// PyTorch's kernels check this as they run, and tracing does not.
bool operands_agree(const Site& s, bool may_group) {
  const auto sizes = [&](Position position) -> const Shape& { return s.meta(position).layout.sizes; };
  for (const Position position : {kQuery, kKey, kValue}) {
    const Layout& layout = s.meta(position).layout;
    const auto is_positive = [](const Expr& size) { return proves_le(1, size); };
    if (layout.sizes.size() != 4 || !std::ranges::all_of(layout.sizes, is_positive)) return false;
  }
  const Shape& query = sizes(kQuery);
  const Shape& key = sizes(kKey);
  const bool groups = may_group && key[1].is_constant() && is_multiple(query[1], key[1].constant());
  if (key != Shape{query[0], groups ? key[1] : query[1], key[2], query[3]} ||
      sizes(kValue) != Shape{key[0], key[1], key[2], s.shape().back()}) {
    return false;
  }
  if (!s.has(kMask)) return true;
  const Shape& mask = sizes(kMask);
  const Shape scores{query[0], query[1], query[2], key[2]};
  const auto stretches = [](const Expr& from, const Expr& to) { return from == 1 || from == to; };
  return s.meta(kMask).dtype == s.dtype() && (mask.size() == 2 || mask.size() == 4) &&
         std::equal(mask.rbegin(), mask.rend(), scores.rbegin(), stretches);
}

// The template keeps up with the library where its tiles are nearly full, and there are enough of them.
bool suits_hopper(const Site& s) {
  constexpr std::int64_t kTileRows = 128;
  constexpr std::int64_t kFewestTiles = 96;
  const Shape& query = s.meta(kQuery).layout.sizes;
  const std::int64_t tiles = ceil_div(query[2], kTileRows).hint();
  const bool has_full_heads = query[3] == s.shape().back() && (query[3] == 64 || query[3] == kLongestRow);
  return has_full_heads && masking_of(s) != Masking::ByTensor && 4 * query[2].hint() >= 3 * tiles * kTileRows &&
         (query[0] * query[1]).hint() * tiles >= kFewestTiles;
}

bool replaces_library(const Site& s) {
  const Work work(s.meta(kQuery).layout.sizes, s.meta(kKey).layout.sizes, s.shape().back());
  const Templates templates = s.tensors().templates();
  if (s.node().results.size() == 1) {
    return work.is_small() || templates == Templates::Always ||
           (templates == Templates::WhereQuicker && suits_hopper(s));
  }
  // What a library's backward expects of a row that is wholly masked is its own affair.
  const Shape& sizes = s.shape();
  return templates == Templates::Always && !s.has(kMask) && product(s.shape(1)) == sizes[0] * sizes[1] * sizes[2];
}

}  // namespace

bool is_fused_row(const Expr& columns) {
  return columns.is_constant() && columns != 0 && columns.constant() % kRowMultiple == 0 &&
         columns.constant() <= kLongestRow;
}

std::optional<TensorRef> place_beneath(Value x) {
  const Viewed viewed(x);
  if (std::optional<TensorRef> found = x.builder().placement(viewed.whole().id())) return found;
  const Node& base = viewed.base.node();
  if (base.in_memory() || base.kind == NodeKind::Strided) return std::nullopt;
  if (base.kind != NodeKind::Scatter && product(base.sizes).hint() > kSmallViewRatio * product(x.sizes()).hint())
    return std::nullopt;
  return x.builder().placement(viewed.over(stored(viewed.base)).id());
}

Values call_attention(const Site& site, HostCall call, const Layout& result, const std::vector<bool>& wanted) {
  GraphBuilder& builder = site.builder();
  std::vector<NodeId> reads;
  for (const Operand& operand : call.operands) {
    if (const auto* tensor = std::get_if<TensorRef>(&operand)) reads.push_back(tensor->buffer);
  }
  NodeId next = builder.next_id() + 1;
  call.results = {{Binding::Kind::Tensor, next++, {}}};
  for (const bool is_wanted : wanted)
    call.results.push_back(is_wanted ? Binding{Binding::Kind::Tensor, next++, {}} : Binding{});
  const NodeId id = builder.call(std::move(call), site.device(), std::move(reads));
  Values results{{builder, builder.result(id, {site.dtype(), site.device(), result})}};
  const Shape rows(result.sizes.begin(), result.sizes.end() - 1);
  const Buffer of_rows{DType::Float32, site.device(), {rows, contiguous_strides(rows), 0}};
  for (const bool is_wanted : wanted)
    results.push_back(is_wanted ? Value(builder, builder.result(id, of_rows)) : Value());
  return results;
}

FusedAttention operands_of_attention(const HostCall& call) {
  const auto tensor = [&](Position position) { return std::get<TensorRef>(call.operands[position]); };
  const auto result = [&](std::size_t k) { return k < call.results.size() ? call.results[k].buffer : -1; };
  FusedAttention fused{tensor(kQuery), tensor(kKey), tensor(kValue), std::nullopt, result(0)};
  fused.is_for_hopper = call.op != kFusedOp;
  fused.log_sums = result(1);
  fused.maxima = result(2);
  return fused;
}

std::optional<double> as_scale(const Argument& argument) {
  return std::visit(
      []<class Scale>(const Scale& scale) -> std::optional<double> {
        if constexpr (std::is_arithmetic_v<Scale>) return static_cast<double>(scale);
        return std::nullopt;
      },
      argument.value);
}

std::optional<AtenNode> as_own_attention(Tensors& tensors, const AtenNode& node) {
  const bool is_flash = node.op == "aten._scaled_dot_product_flash_attention.default";
  const bool is_efficient = node.op == "aten._scaled_dot_product_efficient_attention.default";
  // The CPU's op is on a GPU when `explain` is given one as its target.
  if (!is_flash && !is_efficient && node.op != kCudnnOp &&
      node.op != "aten._scaled_dot_product_flash_attention_for_cpu.default") {
    return std::nullopt;
  }
  const Site traced(tensors, node);
  const auto is_needed = [&](int result) {
    return tensors.is_used(result) && tensors[result].kind == AtenValue::Kind::Tensor;
  };
  if (!traced.equals("dropout_p", 0)) return std::nullopt;

  AtenNode whole{std::string(kWholeOp), {}, {node.results[0]}};
  if (std::any_of(node.results.begin() + 1, node.results.end(), is_needed)) {
    whole.results.push_back(node.results[1]);
    std::copy_if(node.results.begin() + 2, node.results.end(), std::back_inserter(whole.results), is_needed);
  }
  for (const char* name :
       {"query", "key", "value", traced.has("attn_bias") ? "attn_bias" : "attn_mask", "is_causal", "scale"}) {
    whole.arguments.push_back({name, traced.argument(name)});
  }
  const Site s(tensors, whole);
  if (!s.on_gpu() || !operands_agree(s, !is_efficient) || !fits_fused_kernel(s) || !replaces_library(s))
    return std::nullopt;
  // This op alone lines the last query up with the last key.
  if (is_flash && s.flag(kIsCausal) && s.shape()[2] != s.meta(kKey).layout.sizes[2]) return std::nullopt;
  return whole;
}

std::optional<FusedAttention> as_fused_attention(const HostCall& call, const AtenGraph& aten) {
  if (call.op != kFusedOp && call.op != kHopperOp) return std::nullopt;
  const Argument& scale = std::ranges::find(aten.nodes[call.callee].arguments, "scale", &NamedArgument::name)->argument;
  FusedAttention fused = operands_of_attention(call);
  if (const auto* mask = std::get_if<TensorRef>(&call.operands[kMask])) fused.mask = *mask;
  fused.is_causal = std::get<Expr>(call.operands[kIsCausal]) == 1;
  fused.scale = as_scale(scale).value_or(default_scale(fused.query.layout.sizes[3].constant()));
  return fused;
}

void add_attention(Table& table) { table.add(kWholeOp, attention); }

}  // namespace flyback
