// Parts a kernel from its arguments, and settles what it may assume of them.
#pragma once

#include <string>
#include <vector>

#include "schedule/program.h"

namespace flyback {

// Kernels that differ only in the buffers and symbols that they name come out equal.
struct Specialised {
  Kernel kernel;  // in the form that codegen/emit.h describes
  Specialisation parameters;
  std::vector<LaunchArgument> arguments;

  // A size in the kernel's symbols, as one in the plan's.
  [[nodiscard]] Expr in_plan(const Expr& size) const;
};

Expr in_plan(const Expr& size, const std::vector<LaunchArgument>& arguments);

// `key`, and then all that tells one Specialisation from another.
std::string identity_of(std::string key, const Specialisation& parameters);

class Specialiser {
 public:
  Specialiser(const Program& program, const Facts& facts);

  [[nodiscard]] Specialised operator()(Kernel kernel) const;
  [[nodiscard]] Specialised keeping_axes(Kernel kernel) const;
  [[nodiscard]] bool is_aligned(int buffer) const { return is_aligned_[buffer]; }
  // What the facts say of a size, and a guard can confirm.
  [[nodiscard]] Assumptions known_of(const Expr& size) const;

 private:
  void add_pointers(Specialised& result) const;
  void add_sizes(Specialised& result, bool indices_are_small) const;
  void add_draws(Specialised& result) const;
  [[nodiscard]] std::optional<Expr> small_reach(const Kernel& kernel) const;
  [[nodiscard]] Assumptions known_of(const Atom& symbol) const;

  const Program& program_;
  const Facts& facts_;
  std::vector<bool> is_aligned_;   // by buffer
  std::vector<bool> from_inputs_;  // by symbol: only these can be guarded before anything runs
};

}  // namespace flyback
