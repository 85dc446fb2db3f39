#include "ops/random.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

#include "ops/table.h"

namespace flyback {
namespace {

constexpr std::int64_t kLargestInt32 = std::numeric_limits<std::int32_t>::max();
constexpr int kBlockWords = 4;

// The threads that a multiprocessor holds, or 0 if that is not known.
int resident_threads(int compute_capability) {
  constexpr std::array kLarge{80, 90, 100, 103};
  constexpr std::array kSmall{86, 87, 89, 110, 120, 121};
  if (std::ranges::count(kLarge, compute_capability) > 0) return 2048;
  return std::ranges::count(kSmall, compute_capability) > 0 ? 1536 : 0;
}

// A draw that has its threads, and no place in the stream yet.
Draw begin_draw(const Site& s, Distribution distribution) {
  require(s.on_gpu(), "it draws random numbers on the CPU");
  require(!s.has("generator"), "it draws from a generator of its own");
  Draw draw;
  draw.distribution = distribution;
  draw.threads = s.tensors().random().threads();
  return draw;
}

// Eager splits a tensor whose `extent` needs more than 32 bits, and draws for each piece apart.
void require_one_piece(const Site& s, Draw& draw, const Expr& extent) {
  if (extent.range().high <= kLargestInt32) return;
  const Tensors& tensors = s.tensors();
  bool can_guard = tensors.random().facts().small_indices && extent.hint() <= kLargestInt32;
  extent.for_each_atom([&](const Atom& atom) {
    if (atom.kind != AtomKind::Symbol) return;
    const auto is_it = [&](const Expr& size) { return size.mentions(AtomKind::Symbol, atom.id); };
    can_guard = can_guard && std::ranges::any_of(tensors.aten().inputs, [&](int input) {
                  const AtenValue& value = tensors[input];
                  return is_it(value.integer) || std::ranges::any_of(value.layout.sizes, is_it) ||
                         std::ranges::any_of(value.layout.strides, is_it);
                });
  });
  require(can_guard, "its result may be so large that eager draws it in pieces");
  draw.extent = extent;
}

Expr position_in(const Shape& sizes, const std::vector<Expr>& strides) {
  return address({sizes, strides, 0}, coordinates(sizes));
}

Value take(const Site& s, Draw draw, DType type, const Expr& position, const Expr& increment) {
  s.tensors().random().reserve(draw, increment);
  return {s.builder(), s.builder().random(draw, type, s.shape(), position)};
}

Value take_whole_turns(const Site& s, const Draw& draw, DType type, const Expr& position) {
  const Expr blocks = ceil_div(product(s.shape()), draw.threads * values_per_block(draw, type));
  return take(s, draw, type, position, blocks * kBlockWords);
}

// The tensor that eager writes. Tracing makes some ops that work in place give a new one, which may lie otherwise.
const Layout& written_layout(const Site& s) {
  constexpr std::array kOnceInPlace{"aten.uniform.default", "aten.normal_functional.default", "aten.bernoulli.Tensor"};
  return std::ranges::count(kOnceInPlace, s.node().op) > 0 ? s.meta(0).layout : s.result().layout;
}

// A value for each element of the result, in the order of its memory.
Value fill(const Site& s, Draw draw, DType type) {
  const std::vector<Expr>& strides = written_layout(s).strides;
  require_one_piece(s, draw, (span_of({s.shape(), strides, 0}) - 1) * bytes_of(s.dtype()) + 1);
  return take_whole_turns(s, draw, type, position_in(s.shape(), dense_strides(s.shape(), stride_order(strides))));
}

DType drawn_type(const Site& s) { return s.dtype() == DType::Float64 ? DType::Float64 : DType::Float32; }

// As C++ converts to PyTorch's types, which is to a half type by way of float.
double rounded(double value, DType dtype) { return std::get<double>(convert(convert(value, math_type(dtype)), dtype)); }

Value uniform(const Site& s) {
  const Draw draw = begin_draw(s, Distribution::Uniform);
  const DType dtype = s.dtype();
  require(is_float(dtype), "its result is not of a float type");
  const double low = rounded(s.number_or("from", 0), dtype);
  const double high = rounded(s.number_or("to", 1), dtype);
  const double range = rounded(high - low, dtype);
  require(s.number_or("from", 0) <= s.number_or("to", 1) && std::isfinite(range), "its bounds are not valid");
  const Value unit = fill(s, draw, drawn_type(s));
  const Value value = cast(low == 0 && high == 1 ? unit : fma(unit, range, low), dtype);
  return where(eq(value, high), low, value);
}

Value normal(const Site& s) {
  const Draw draw = begin_draw(s, Distribution::Normal);
  require(is_float(s.dtype()), "its result is not of a float type");
  const double mean = s.number_or("mean", 0);
  const double deviation = s.number_or("std", 1);
  require(deviation >= 0, "its standard deviation is negative");
  return cast(fma(fill(s, draw, drawn_type(s)), deviation, mean), s.dtype());
}

// Whether `dtype` holds every integer from 0 to `value`.
bool counts_to(DType dtype, std::int64_t value) {
  if (!is_float(dtype)) return convert(value, dtype) == Scalar(value);
  const int digits = dtype == DType::BFloat16 ? 8 : dtype == DType::Float16 ? 11 : dtype == DType::Float32 ? 24 : 53;
  return -(std::int64_t{1} << digits) <= value && value <= std::int64_t{1} << digits;
}

Value randint(const Site& s) {
  Draw draw = begin_draw(s, Distribution::Integer);
  const std::int64_t low = s.has("low") ? s.integer("low") : 0;
  const std::int64_t high = s.integer("high");
  require(low < high && !__builtin_sub_overflow(high, low, &draw.range), "its range is empty or too wide");
  require(counts_to(s.dtype(), low) && counts_to(s.dtype(), high - 1), "its dtype does not hold all of its range");
  const Value drawn = fill(s, draw, DType::Int64);
  return cast(low == 0 ? drawn : drawn + s.constant(low, DType::Int64), s.dtype());
}

double probability(const Site& s) {
  const double p = s.number("p");
  require(p >= 0 && p <= 1, "its probability is not between 0 and 1");
  return p;
}

Value bernoulli_of_number(const Site& s) {
  const Draw draw = begin_draw(s, Distribution::Uniform);
  const double p = probability(s);
  return cast(fill(s, draw, drawn_type(s)) < p, s.dtype());
}

// Eager gives each four elements a thread, however many that takes.
Value bernoulli_of_tensor(const Site& s) {
  constexpr int kIncrement = 12;
  Draw draw = begin_draw(s, Distribution::Uniform);
  const Value given = s.tensor(s.has("p") ? 1 : 0);
  require(is_float(given.dtype()), "its probabilities are not of a float type");
  const Layout rows{s.shape(), contiguous_strides(s.shape()), written_layout(s).offset};
  require(same_places(written_layout(s), rows), "its result is not contiguous");
  const Value p = broadcast(cast(given, drawn_type(s)), s.shape());
  const Expr count = product(s.shape());
  require_one_piece(s, draw, count + 1);
  draw.widest = kBlockWords;
  draw.threads = kLargestInt32;
  const Value unit = take(s, draw, DType::Float32, position_in(rows.sizes, rows.strides), min(count, 1) * kIncrement);

  // Eager asserts on the device that each is a probability. Here one that is not is a bad index.
  const Value is_bad = cast(~((p >= 0) & (p <= 1)), DType::Int64);
  const Value checked = p.with(s.builder().check_index(is_bad.id(), 1, false));
  return cast((cast(unit, p.dtype()) <= p) ^ cast(checked, DType::Bool), s.dtype());
}

// How many elements of `value` eager could load at once, going by its address.
int aligned_elements(const Site& s, int value) {
  constexpr int kVectorBytes = 16;
  const Tensors& tensors = s.tensors();
  const int root = tensors.root_of(value);
  Expr offset = tensors[value].layout.offset;
  if (tensors.is_borrowed(root)) {
    // The kernel that reads the input is what guards its alignment. A bundle's runtime aligns it.
    const std::vector<int>& inputs = tensors.aten().inputs;
    const std::vector<bool>& is_aligned = tensors.random().facts().aligned_inputs;
    const auto input = std::ranges::find(inputs, root) - inputs.begin();
    const bool is_guarded = input < std::ssize(is_aligned) && is_aligned[input] &&
                            (tensors.is_used(s.node().results[0]) || !tensors.is_used(s.node().results[1]));
    require(is_guarded || tensors.aten().standalone, "eager's mask depends on its input's alignment, which may vary");
    offset = tensors.layout_within(value, root).offset;
  }
  const int most = kVectorBytes / bytes_of(tensors[value].dtype);
  const Expr rest = mod(offset, most);
  require(rest.is_constant(), "eager's mask depends on its input's alignment, which may vary");
  return static_cast<int>(std::gcd(rest.constant(), most));
}

// Eager takes vectors in the order of memory, and single elements in the order of their coordinates.
Value draw_for_dropout(const Site& s, Draw draw) {
  const Layout& input = s.meta(0).layout;
  const std::vector<Expr> rows = contiguous_strides(input.sizes);
  if (is_dense(input)) {
    draw.widest = aligned_elements(s, s.value_of(0));
    draw.count = mod(product(input.sizes), draw.widest);
    if (draw.count.is_constant()) {
      draw.widest = static_cast<int>(std::gcd(std::exchange(draw.count, 0).constant(), draw.widest));
    } else {
      draw.count = product(input.sizes);
      require(is_multiple(draw.count, 2) || same_places(input, {input.sizes, rows, input.offset}),
              "the order of eager's mask depends on its input's size");
    }
  } else {
    require(span_of({input.sizes, input.strides, 0}).is_constant() && product(input.sizes).is_constant(),
            "eager's mask depends on whether its input has gaps, which may vary");
  }
  return take_whole_turns(s, draw, DType::Float32, position_in(input.sizes, draw.widest > 1 ? input.strides : rows));
}

Values native_dropout(const Site& s) {
  if (s.equals("train", 0)) return {s.tensor(0), s.constant(1.0, s.result(1).dtype, s.shape(1))};
  const Draw draw = begin_draw(s, Distribution::Uniform);
  require(is_float(s.dtype()), "its input is not of a float type");
  // With p = 0 the generator still moves on, and with p = 1 it does not.
  if (probability(s) == 1) return {s.zeros(0), s.zeros(1)};
  const Value x = s.math(0);
  const double share = rounded(1 - probability(s), x.dtype());
  const Value kept = cast(draw_for_dropout(s, draw), x.dtype()) < share;
  return {x * cast(kept, x.dtype()) * (1 / share), kept};
}

}  // namespace

void add_random(Table& table) {
  table.add("rand rand.generator rand_like rand_like.generator uniform", uniform);
  table.add("randn randn.generator randn_like randn_like.generator normal_functional normal.float_float", normal);
  table.add(
      "randint randint.generator randint.low randint.low_generator randint_like randint_like.generator "
      "randint_like.low_dtype randint_like.low_generator_dtype",
      randint);
  table.add("bernoulli.p", bernoulli_of_number);
  table.add("bernoulli bernoulli.Tensor", bernoulli_of_tensor);
  table.add("native_dropout", native_dropout);
}

bool is_random_op(std::string_view op) {
  static const Table kDraws = [] {
    Table table;
    add_random(table);
    return table;
  }();
  return kDraws.find(std::string(op)) != nullptr;
}

bool has_random_ops_on_gpu(const AtenGraph& aten) {
  return std::ranges::any_of(aten.nodes, [&](const AtenNode& node) {
    return !node.results.empty() && aten.values[node.results[0]].device == Device::Cuda && is_random_op(node.op);
  });
}

RandomStream::RandomStream(const AtenGraph& aten, const Facts& facts, const Target& target, GraphBuilder& builder)
    : aten_(aten),
      facts_(facts),
      target_(target),
      builder_(builder),
      is_needed_(has_random_ops_on_gpu(aten)),
      symbol_count_(aten.symbol_count) {}

void RandomStream::start_run() {
  if (is_needed_) runs_.push_back({builder_.call(HostCall{}, Device::Cuda, {})});
}

// Any fallback may draw, or define a size that a later draw has.
void RandomStream::note_host_call(const AtenNode& node, bool is_library) {
  const auto dropout = std::ranges::find(node.arguments, "dropout_p", &NamedArgument::name);
  const auto* p = dropout == node.arguments.end() ? nullptr : std::get_if<double>(&dropout->argument.value);
  if (!is_library || (dropout != node.arguments.end() && (p == nullptr || *p != 0))) start_run();
}

// A smaller tensor gets a smaller grid, in which each element has a thread: just as it has in this one.
Expr RandomStream::threads() {
  if (!aten_.random_obstacle.empty()) decline(aten_.random_obstacle);
  const int resident = resident_threads(target_.compute_capability);
  require(resident > 0, "the grid that eager draws with on this GPU is not known");
  if (multiprocessors_symbol_ < 0) multiprocessors_symbol_ = symbol_count_++;
  return Expr::symbol(multiprocessors_symbol_, {1, kLargestInt32 / resident}, target_.multiprocessors) * resident;
}

void RandomStream::reserve(Draw& draw, const Expr& increment) {
  Run& run = runs_.back();
  if (run.first_op < 0) {
    run.first_op = builder_.origin();
    run.start.seed = Expr::symbol(symbol_count_++, {}, 0);
    run.start.offset = Expr::symbol(symbol_count_++, {}, 0);
    run.start.captured = Expr::symbol(symbol_count_++, {}, -1);
  }
  draw.seed = run.start.seed;
  draw.offset = run.start.offset;
  draw.captured = run.start.captured;
  draw.skipped = run.length;
  run.length += increment;
}

int RandomStream::finish(Graph& graph) const {
  graph.symbol_count = symbol_count_;
  for (const Run& run : runs_) {
    HostCall call{run.first_op, "flyback.reserve_random", false, {run.length}, {}, ReserveRandom{}};
    for (const Expr& result : {run.start.seed, run.start.offset, run.start.captured}) {
      call.results.push_back({Binding::Kind::Integer, -1, result});
    }
    Node& node = graph.nodes[run.call];
    node.origin = run.first_op;
    node.call = std::make_shared<const Call>(std::move(call));
    if (run.first_op >= 0) continue;
    // Other nodes have their numbers by now, so one that nothing uses takes its place.
    node = {};
    node.kind = NodeKind::Undefined;
    node.dtype = DType::Bool;
  }
  return multiprocessors_symbol_;
}

}  // namespace flyback
