// The lowering of each ATen op, by name.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "ops/site.h"

namespace flyback {

// A lowering gives a value for each result, in that result's type or its math type. It may leave a literal in place
// of a result that is None.
struct Lowering {
  Value (*one)(const Site&) = nullptr;
  Values (*many)(const Site&) = nullptr;
  bool is_view = false;  // a result on an operand's storage may be read by its strides instead

  // The results with exactly PyTorch's types and sizes. Declines if they cannot be made so.
  [[nodiscard]] Values run(const Site& site) const;
};

class Table {
 public:
  // `names` are separated by spaces. "add.Tensor" is short for "aten.add.Tensor", and "neg" for "aten.neg.default".
  // One in higher_order has no overload.
  void add(std::string_view names, Value (*lowering)(const Site&)) { insert(names, {lowering, nullptr, false}); }
  void add(std::string_view names, Values (*lowering)(const Site&)) { insert(names, {nullptr, lowering, false}); }
  void add_view(std::string_view names, Value (*lowering)(const Site&)) { insert(names, {lowering, nullptr, true}); }
  void add_view(std::string_view names, Values (*lowering)(const Site&)) { insert(names, {nullptr, lowering, true}); }

  [[nodiscard]] const Lowering* find(const std::string& op) const;

 private:
  void insert(std::string_view names, const Lowering& lowering);

  std::unordered_map<std::string, Lowering> entries_;
};

const Table& lowerings();

// One for each family's file.
void add_activations(Table& table);
void add_attention(Table& table);
void add_bessel(Table& table);
void add_convolution(Table& table);
void add_factories(Table& table);
void add_flex_attention(Table& table);
void add_foreach(Table& table);
void add_grid_sampling(Table& table);
void add_indexing(Table& table);
void add_losses(Table& table);
void add_matmul(Table& table);
void add_norms(Table& table);
void add_patches(Table& table);
void add_pointwise(Table& table);
void add_polynomials(Table& table);
void add_pooling(Table& table);
void add_random(Table& table);
void add_rearrangements(Table& table);
void add_reductions(Table& table);
void add_scans(Table& table);
void add_scatters(Table& table);
void add_searching(Table& table);
void add_special(Table& table);
void add_template_products(Table& table);
void add_upsampling(Table& table);
void add_views(Table& table);

}  // namespace flyback
