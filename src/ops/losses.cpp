// Loss functions and their gradients.
#include "ops/indexing.h"
#include "ops/table.h"

namespace flyback {
namespace {

// ATen's values of the `reduction` argument.
constexpr std::int64_t kNone = 0;
constexpr std::int64_t kMean = 1;

Value total(Value x) { return reshape(sum(x, dim_range(0, x.rank())), {}); }

Value reduced(const Site& s, Value loss) {
  const std::int64_t reduction = s.integer("reduction");
  if (reduction == kNone) return loss;
  return reduction == kMean ? total(loss) / number(loss, product(loss.sizes())) : total(loss);
}

// For a backward op with the arguments (gradient, self, target), given each element's slope.
Value chained(const Site& s, Value slope) {
  const Value gradient = slope * s.math(0);
  return s.integer("reduction") == kMean ? gradient / number(slope, product(s.meta(1).layout.sizes)) : gradient;
}

Value smooth_l1(const Site& s) {
  const Value error = abs(s.math(0) - s.math(1));
  const double beta = s.number("beta");
  return reduced(s, beta == 0 ? error : where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta));
}

Value smooth_l1_backward(const Site& s) {
  require(s.number("beta") > 0, "its beta is 0");
  return chained(s, minimum(maximum((s.math(1) - s.math(2)) / s.number("beta"), -1), 1));
}

Value huber(const Site& s) {
  const Value error = abs(s.math(0) - s.math(1));
  const double delta = s.number("delta");
  return reduced(s, where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)));
}

Value huber_backward(const Site& s) {
  return chained(s, minimum(maximum(s.math(1) - s.math(2), -s.number("delta")), s.number("delta")));
}

Value bce_with_logits(const Site& s) {
  const Value x = s.math(0);
  const Value target = s.math(1);
  Value log_probability = log_sigmoid(x);
  if (s.has("pos_weight")) log_probability = log_probability * ((s.math("pos_weight") - 1) * target + 1);
  const Value loss = (1 - target) * x - log_probability;
  return reduced(s, s.has("weight") ? loss * s.math("weight") : loss);
}

Value soft_margin(const Site& s) { return reduced(s, log1p(exp(-s.math(0) * s.math(1)))); }

Value soft_margin_backward(const Site& s) {
  const Value odds = exp(-s.math(1) * s.math(2));
  return chained(s, -s.math(2) * odds / (1 + odds));
}

// The targets of an NLL loss, shaped like its input but with one class.
struct Targets {
  int class_dim;
  Value is_counted;
  Value label;  // 0 where ignored, so that it is in range
  Value weight;
};

Targets targets_of(const Site& s) {
  Shape sizes = s.meta("self").layout.sizes;
  const int class_dim = sizes.size() > 1 ? 1 : 0;
  sizes.at(class_dim) = 1;
  const Value given = reshape(cast(s.tensor("target"), DType::Int64), sizes);
  const Value is_counted = ne(given, s.operand("ignore_index", DType::Int64));
  const Value label = where(is_counted, given, 0);
  const Value weight = s.has("weight") ? gather(s.math("weight"), {sizes, {0}, {{0, label}}, false})
                                       : s.constant(1.0, math_type(s.dtype()), sizes);
  return {class_dim, is_counted, label, weight};
}

Values nll_loss(const Site& s) {
  const Targets t = targets_of(s);
  const Shape& sizes = t.label.sizes();
  const Value picked = gather(s.math(0), {sizes, coordinates(sizes), {{t.class_dim, t.label}}, false});
  const Value loss = where(t.is_counted, -picked * t.weight, 0);
  const Value total_weight = total(where(t.is_counted, t.weight, 0));
  const std::int64_t reduction = s.integer("reduction");
  if (reduction == kNone) return {reshape(loss, s.shape()), t.class_dim == 0 ? total_weight : s.zeros(1)};
  return {reduction == kMean ? total(loss) / total_weight : total(loss), total_weight};
}

Value nll_loss_backward(const Site& s) {
  const Targets t = targets_of(s);
  const std::int64_t reduction = s.integer("reduction");
  Value gradient = reshape(s.math(0), reduction == kNone ? t.label.sizes() : Shape{});
  if (reduction == kMean) gradient = gradient / s.math("total_weight");
  const Value column = s.index(coordinates(s.shape())[t.class_dim], s.shape());
  return where(eq(column, t.label), where(t.is_counted, -gradient * t.weight, 0), 0);
}

}  // namespace

void add_losses(Table& table) {
  table.add("mse_loss", [](const Site& s) { return reduced(s, square(s.math(0) - s.math(1))); });
  table.add("mse_loss_backward", [](const Site& s) { return chained(s, 2 * (s.math(1) - s.math(2))); });
  table.add("l1_loss", [](const Site& s) { return reduced(s, abs(s.math(0) - s.math(1))); });
  table.add("smooth_l1_loss", smooth_l1);
  table.add("smooth_l1_loss_backward", smooth_l1_backward);
  table.add("huber_loss", huber);
  table.add("huber_loss_backward", huber_backward);
  table.add("soft_margin_loss", soft_margin);
  table.add("soft_margin_loss_backward", soft_margin_backward);
  table.add("binary_cross_entropy_with_logits", bce_with_logits);
  table.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  table.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
}

}  // namespace flyback
