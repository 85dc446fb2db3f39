// Hands matrix products on a GPU to a template, with the work around them.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "schedule/program.h"

namespace flyback {

struct ProductRules {
  // Why the template cannot take a product; null if it can.
  std::function<const char*(const MatMul&)> obstacle;
  // Whether one launch of it beats the library and the kernels that would follow.
  std::function<bool(std::span<const Task>)> is_quicker;
  // Whether two products can be in one launch. If it is not set, none can.
  std::function<bool(const MatMul&, const MatMul&)> are_alike = {};
  // Whether is_quicker goes by a timing, and not by an estimate.
  std::function<bool(const Product&)> was_timed = {};
};

// A launch of the template.
struct ProductLaunch {
  std::size_t first;  // of its tasks
  std::size_t count;
  std::vector<int> replaced;  // the tasks that were there before, by their old numbers and in their order
};

// Each product that the template takes becomes one of the `products` of a kernel: the pointwise one that first reads
// it, where that reads every element once, and otherwise one that stores it. The others get the reason as a refusal.
std::vector<ProductLaunch> fuse_products(Program& program, const ProductRules& rules);

}  // namespace flyback
