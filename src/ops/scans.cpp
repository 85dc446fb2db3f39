#include "ops/scans.h"

#include "ops/indexing.h"
#include "ops/table.h"

namespace flyback {
namespace {

template <Reduction reduction>
Value running(const Site& s) {
  const Value x = widen(cast(s.tensor(0), s.dtype()));
  if (x.rank() == 0) return x;
  require(x.dtype() != DType::Bool, "it accumulates in bool");
  // Eager's CPU kernel accumulates float32 in float64.
  const DType wide = s.dtype() == DType::Float32 && !s.on_gpu() ? DType::Float64 : compute_type(s.dtype());
  return cast(scan(reduction, cast(x, wide), s.dim("dim", x.rank())), x.dtype());
}

// Among ties and among NaNs the latest wins.
template <Reduction reduction>
Values running_extreme(const Site& s) {
  const Value given = with_a_dim(s.tensor(0));
  const int dim = s.dim("dim", given.rank());
  const Value x = cast(given, given.dtype() == DType::Bool ? DType::Int32 : compute_type(given.dtype()));
  const Value best = scan(reduction, x, dim);
  const std::vector<Expr> at = coordinates(x.sizes());
  const Value positions = scan(Reduction::Max, where(eq(x, best) | ne(x, x), s.index(at[dim], x.sizes()), 0), dim);
  // Only its position tells which of two zeros won.
  const Value values = is_float(x.dtype()) ? gather(x, {x.sizes(), at, {{dim, positions}}, false}) : best;
  return {reshape(cast(values, s.dtype()), s.shape()), reshape(positions, s.shape())};
}

Value running_log_sum_exp(const Site& s) {
  require(is_float(s.meta(0).dtype), "its operand is not a float");
  const Value x = with_a_dim(s.math(0));
  return reshape(scan(Reduction::LogSumExp, x, s.dim("dim", x.rank())), s.shape());
}

}  // namespace

// One block of a GPU scans a row. A few long rows are cut into pieces, which start from the totals of those before.
Value scan(Reduction reduction, Value x, int dim) {
  constexpr std::int64_t kPiece = 4096;
  constexpr std::int64_t kFewRows = 64;
  const Expr& length = x.size(dim);
  if (x.node().device != Device::Cuda || reduction != Reduction::Sum || length.hint() < 8 * kPiece ||
      product(x.sizes()).hint() >= kFewRows * length.hint()) {
    return x.with(x.builder().scan(reduction, x.id(), dim));
  }
  Shape sizes = x.sizes();
  sizes[dim] = kPiece;
  sizes.insert(sizes.begin() + dim, ceil_div(length, kPiece));
  std::vector<Expr> at = coordinates(sizes);
  at[dim + 1] += at[dim] * kPiece;
  at.erase(at.begin() + dim);
  const Value pieces = view_or(x, at, length - 1 - at[dim], full(x, 0, sizes));

  const Value totals = scan(reduction, sum(pieces, {dim + 1}), dim);
  at = coordinates(totals.sizes());
  at[dim] += -1;
  const Value joined = scan(reduction, pieces, dim + 1) + view_or(totals, at, at[dim], full(x, 0, totals.sizes()));
  at = coordinates(x.sizes());
  at.insert(at.begin() + dim + 1, mod(at[dim], kPiece));
  at[dim] = floor_div(at[dim], kPiece);
  return view(joined, x.sizes(), at);
}

void add_scans(Table& table) {
  table.add("cumsum", running<Reduction::Sum>);
  table.add("cumprod", running<Reduction::Prod>);
  table.add("cummax", running_extreme<Reduction::Max>);
  table.add("cummin", running_extreme<Reduction::Min>);
  table.add("logcumsumexp _logcumsumexp", running_log_sum_exp);
}

}  // namespace flyback
