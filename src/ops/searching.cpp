// Looking values up among others.
#include <bit>

#include "ops/indexing.h"
#include "ops/table.h"

namespace flyback {
namespace {

// Beyond this many candidates, eager's sort beats comparing with each.
constexpr std::int64_t kMaxComparedCandidates = 256;

// Eager's bisection, step for step, so that NaN and unsorted boundaries give its answers too.
Value insertion_point(const Site& s, Key boundaries_key, Key values_key) {
  require(!s.has("sorter"), "it has a sorter");
  const DType dtype = s.common_type(boundaries_key, values_key);
  const Value boundaries = s.rounded(boundaries_key, dtype);
  const Value values = s.rounded(values_key, dtype);
  const int last = boundaries.rank() - 1;
  require(last == 0 || last == values.rank() - 1, "its boundaries do not match its values");
  require(!s.has("side") || s.text("side") == "left" || s.text("side") == "right", "its side is not known");
  require(!(s.flag("right") && s.text("side") == "left"), "it names both sides");
  require(boundaries.size(last).is_constant(), "the number of boundaries is symbolic");
  const bool goes_right = s.flag("right") || s.text("side") == "right";
  const std::int64_t count = boundaries.size(last).constant();

  const Shape& sizes = values.sizes();
  const std::vector<Expr> at = last == 0 ? std::vector<Expr>{0} : coordinates(sizes);
  Value low = s.constant(std::int64_t{0}, DType::Int64, sizes);
  Value high = s.constant(count, DType::Int64, sizes);
  for (auto steps = std::bit_width(static_cast<std::uint64_t>(count)); steps > 0; --steps) {
    const Value middle = apply(Op::Shr, {low + high, 1});
    const Value found = gather(boundaries, {sizes, at, {{last, minimum(middle, static_cast<double>(count - 1))}}});
    const Value lies_below = (goes_right ? found > values : found >= values) | eq(low, high);
    high = where(lies_below, middle, high);
    low = where(lies_below, low, middle + 1);
  }
  return cast(low, s.dtype());
}

Value bucket(const Site& s) {
  require(s.tensor(1).rank() == 1, "its boundaries are not a vector");
  return insertion_point(s, 1, 0);
}

Value is_in(const Site& s) {
  const DType dtype = s.common_type(0, 1);
  require(dtype != DType::Bool, "it compares bools");
  const Value candidates = flatten(s.rounded(1, dtype));
  require(candidates.size(0).hint() <= kMaxComparedCandidates, "it has many candidates");
  Shape column = s.shape();
  column.emplace_back(1);
  const Value matches = cast(eq(reshape(s.rounded(0, dtype), column), candidates), DType::Int32);
  const Value found = reshape(reduce(Reduction::Max, matches, {matches.rank() - 1}), s.shape()) > 0;
  return s.flag("invert") ? ~found : found;
}

}  // namespace

void add_searching(Table& table) {
  table.add("searchsorted.Tensor searchsorted.Scalar", [](const Site& s) { return insertion_point(s, 0, 1); });
  table.add("bucketize.Tensor bucketize.Scalar", bucket);
  table.add("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", is_in);
}

}  // namespace flyback
