// Layer, RMS, group and batch normalisation, forward and backward.
#include <limits>

#include "ops/table.h"

namespace flyback {
namespace {

// Parameters and statistics may be in float32 beside a half-precision input.
Value real(const Site& s, Key key) { return widen(s.tensor(key)); }

// The k-th result's shape, for a value with as many elements. A result that is None or empty needs no value.
Value as_result(const Site& s, std::size_t k, Value x) {
  return s.result(k).kind != AtenValue::Kind::Tensor || is_empty(s.shape(k)) ? Value() : reshape(x, s.shape(k));
}

struct Moments {
  Value mean;
  Value variance;
  Value rstd;
};

Moments moments(Value x, const Dims& dims, double epsilon) {
  require(count_over(x, dims) != 0, "it normalises over no elements");
  const auto [centre, squares] = spread_of(x, dims);
  const Value variance = squares / number(squares, count_over(x, dims));
  return {centre, variance, rsqrt(variance + epsilon)};
}

// Applies the weight and bias, where there are any. `fit` shapes each to broadcast.
template <class Fit>
Value affine(const Site& s, Value x, Fit fit) {
  if (s.has("weight") && s.has("bias")) return fma(x, fit(real(s, "weight")), fit(real(s, "bias")));
  if (s.has("weight")) return x * fit(real(s, "weight"));
  return s.has("bias") ? x + fit(real(s, "bias")) : x;
}

// The gradient with respect to x of `normal`, which is (x - mean) * rstd.
Value normal_gradient(Value gradient, Value normal, Value rstd, const Dims& dims) {
  return (gradient - mean(gradient, dims) - normal * mean(gradient * normal, dims)) * rstd;
}

int leading_rank(const Site& s, Value x) { return x.rank() - static_cast<int>(s.sizes("normalized_shape").size()); }

// A statistic of each row, shaped to broadcast over it.
Value per_row(const Site& s, Key key, Value x) {
  Shape sizes(x.sizes().begin(), x.sizes().begin() + leading_rank(s, x));
  sizes.resize(x.sizes().size(), 1);
  return reshape(real(s, key), sizes);
}

Values layer_norm(const Site& s) {
  const Value x = real(s, 0);
  const Moments m = moments(s.tensor(0), dim_range(leading_rank(s, x), x.rank()), s.number("eps"));
  return {affine(s, (x - m.mean) * m.rstd, std::identity()), as_result(s, 1, m.mean), as_result(s, 2, m.rstd)};
}

Values layer_norm_backward(const Site& s) {
  const Value gradient = real(s, 0);
  const Value x = real(s, 1);
  const Dims outer = dim_range(0, leading_rank(s, x));
  const Value rstd = per_row(s, "rstd", x);
  const Value normal = (x - per_row(s, "mean", x)) * rstd;
  const Value weighted = s.has("weight") ? gradient * real(s, "weight") : gradient;
  return {normal_gradient(weighted, normal, rstd, dim_range(leading_rank(s, x), x.rank())),
          as_result(s, 1, sum(gradient * normal, outer)), as_result(s, 2, sum(gradient, outer))};
}

Values rms_norm(const Site& s) {
  const Value x = real(s, 0);
  const double machine_epsilon =
      x.dtype() == DType::Float64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  const Dims inner = dim_range(leading_rank(s, x), x.rank());
  const Value rstd = rsqrt(mean(square(x), inner) + s.number_or("eps", machine_epsilon));
  return {affine(s, x * rstd, std::identity()), as_result(s, 1, rstd)};
}

Values rms_norm_backward(const Site& s) {
  const Value gradient = real(s, 0);
  const Value x = real(s, 1);
  const int lead = leading_rank(s, x);
  const Value rstd = per_row(s, "rstd", x);
  const Value normal = x * rstd;
  const Value weighted = s.has("weight") ? gradient * real(s, "weight") : gradient;
  return {(weighted - normal * mean(weighted * normal, dim_range(lead, x.rank()))) * rstd,
          as_result(s, 1, sum(gradient * normal, dim_range(0, lead)))};
}

// Splits the channels: [N, C, ...] becomes [N, groups, C / groups, ...].
Value grouped(const Site& s, Value x) {
  Shape sizes = x.sizes();
  sizes.at(1) = floor_div(sizes.at(1), s.size("group"));
  sizes.insert(sizes.begin() + 1, s.size("group"));
  return reshape(x, sizes);
}

Values group_norm(const Site& s) {
  const Value x = grouped(s, s.tensor(0));
  const Moments m = moments(x, dim_range(2, x.rank()), s.number("eps"));
  const Value normal = reshape((widen(x) - m.mean) * m.rstd, s.shape());
  return {affine(s, normal, [&](Value vector) { return along(vector, 1, normal.rank()); }), as_result(s, 1, m.mean),
          as_result(s, 2, m.rstd)};
}

Values group_norm_backward(const Site& s) {
  const Value upstream = real(s, 0);
  const Value gradient = grouped(s, upstream);
  const Value x = grouped(s, real(s, 1));
  Shape per_group{x.size(0), x.size(1)};
  per_group.resize(x.sizes().size(), 1);
  const Value rstd = reshape(real(s, "rstd"), per_group);
  const Value normal = (x - reshape(real(s, "mean"), per_group)) * rstd;
  const Value weighted =
      s.has("weight") ? grouped(s, upstream * along(real(s, "weight"), 1, upstream.rank())) : gradient;
  Dims others = dim_range(3, x.rank());
  others.push_back(0);
  return {as_result(s, 0, normal_gradient(weighted, normal, rstd, dim_range(2, x.rank()))),
          as_result(s, 1, sum(gradient * normal, others)), as_result(s, 2, sum(gradient, others))};
}

Dims all_but_channels(Value x) {
  Dims dims = dim_range(2, x.rank());
  dims.push_back(0);
  return dims;
}

// Results that no caller reads for their values, such as cuDNN's reserve, must be empty.
Values batch_norm_in_eval(const Site& s) {
  const Value x = real(s, 0);
  auto channels = [&](Value vector) { return along(vector, 1, x.rank()); };
  const Value centre = real(s, "running_mean");
  const Value rstd = 1 / sqrt(real(s, "running_var") + s.number(s.has("eps") ? "eps" : "epsilon"));
  const Value scale = channels(s.has("weight") ? rstd * real(s, "weight") : rstd);
  const Value centred = x - channels(centre);
  Values results{s.has("bias") ? fma(centred, scale, channels(real(s, "bias"))) : centred * scale,
                 as_result(s, 1, centre), as_result(s, 2, rstd)};
  results.resize(s.node().results.size());
  return results;
}

Values batch_norm_in_training(const Site& s, bool returns_running) {
  require(returns_running || !s.has("running_mean"), "it updates its running statistics in place");
  const Value x = real(s, 0);
  const Dims dims = all_but_channels(x);
  const Moments m = moments(s.tensor(0), dims, s.number("eps"));
  Values results{affine(s, (x - m.mean) * m.rstd, [&](Value vector) { return along(vector, 1, x.rank()); }),
                 as_result(s, 1, m.mean), as_result(s, 2, m.rstd)};
  if (returns_running) {
    const double momentum = s.number("momentum");
    const Value count = number(x, count_over(x, dims));
    auto blend = [&](Key old, Value seen) { return along(seen, 0, 1) * momentum + real(s, old) * (1 - momentum); };
    results.push_back(blend("running_mean", m.mean));
    results.push_back(blend("running_var", m.variance * count / (count - 1)));
  }
  return results;
}

Values batch_norm(const Site& s) {
  return s.flag("training") ? batch_norm_in_training(s, false) : batch_norm_in_eval(s);
}

Values batch_norm_backward(const Site& s) {
  const Value gradient = real(s, 0);
  const Value x = real(s, 1);
  auto channels = [&](Key key) { return along(real(s, key), 1, x.rank()); };
  const bool trains = s.flag("train");
  const Dims dims = all_but_channels(x);
  const Value rstd = trains ? channels("save_invstd") : 1 / sqrt(channels("running_var") + s.number("eps"));
  const Value normal = (x - channels(trains ? "save_mean" : "running_mean")) * rstd;
  const Value scale = s.has("weight") ? rstd * channels("weight") : rstd;
  return {trains ? normal_gradient(gradient, normal, scale, dims) : gradient * scale,
          as_result(s, 1, sum(gradient * normal, dims)), as_result(s, 2, sum(gradient, dims))};
}

}  // namespace

void add_norms(Table& table) {
  table.add("native_layer_norm", layer_norm);
  table.add("native_layer_norm_backward", layer_norm_backward);
  table.add("_fused_rms_norm", rms_norm);
  table.add("_fused_rms_norm_backward", rms_norm_backward);
  table.add("native_group_norm", group_norm);
  table.add("native_group_norm_backward", group_norm_backward);
  table.add("_native_batch_norm_legit_no_training _batch_norm_no_update", batch_norm_in_eval);
  table.add("native_batch_norm _native_batch_norm_legit.no_stats", batch_norm);
  table.add("_native_batch_norm_legit_functional", [](const Site& s) {
    require(s.flag("training"), "it is not in training mode");
    return batch_norm_in_training(s, true);
  });
  table.add("_batch_norm_with_update_functional", [](const Site& s) {
    Values results = batch_norm_in_training(s, true);
    results.insert(results.begin() + 3, Value());  // cuDNN's reserve
    return results;
  });
  table.add("cudnn_batch_norm", [](const Site& s) {
    require(!s.flag("training"), "cuDNN's backward pass needs its own reserve");
    return batch_norm_in_eval(s);
  });
  table.add("native_batch_norm_backward", batch_norm_backward);
}

}  // namespace flyback
