// Builds and rewrites kernels. Equal instructions are made once.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/loop.h"

namespace flyback {

class KernelBuilder {
 public:
  KernelBuilder(Device device, std::vector<Axis> axes);

  int add(Instr instr);
  int constant(Scalar value, DType type);
  int test(const Expr& index);
  int supplied(int number, DType storage);
  int load(int buffer, DType storage, const Expr& index, std::vector<Expr> guard = {});
  int apply(Op op, std::vector<int> operands);
  int convert(int value, DType type);
  int round(int value, DType storage);  // adds nothing if `storage` is known to hold the value exactly
  int check_index(int value, const Expr& extent, bool wraps, std::vector<Expr> guard = {});
  int reduce(Reduction reduction, int value, const Expr& position = 0);
  void write(Write write) { kernel_.writes.push_back(std::move(write)); }

  // Copies another kernel's instructions and writes, with its axes and symbols replaced as `leaves` says. `edit` sees
  // each instruction once it is translated, and may change it or name a value to use instead.
  using Edit = std::function<std::optional<int>(Instr&)>;
  void append(const Kernel& other, const Expr::Substitution& leaves, const Edit& edit = {});

  [[nodiscard]] const Kernel& kernel() const { return kernel_; }

  // The kernel, less the instructions that no write needs.
  Kernel finish() &&;

 private:
  [[nodiscard]] bool holds_exactly(int value, DType storage) const;

  Kernel kernel_;
  std::unordered_multimap<std::size_t, int> by_hash_;
};

// Replaces axis K with coordinates[K].
Expr::Substitution replace_axes(std::vector<Expr> coordinates);

// `kernel` over new axes, in which its old ones have the given coordinates.
Kernel reindex(const Kernel& kernel, std::vector<Axis> axes, std::vector<Expr> coordinates);

void drop_unused_instructions(Kernel& kernel);

// Every index and guard condition of a kernel.
void for_each_index(const Kernel& kernel, const std::function<void(const Expr&)>& visit);

}  // namespace flyback
