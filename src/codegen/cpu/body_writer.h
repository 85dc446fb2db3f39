// Writes a CPU kernel's instructions into whatever loops its caller has opened.
//
// Instruction K is the variable vK: a scalar if it is the same in every lane, and otherwise a vector. Axis K is iK,
// which for the vector axis is the first lane's coordinate. Buffer K is pK.
#pragma once

#include <string>
#include <vector>

#include "codegen/c_text.h"
#include "ir/dependence.h"
#include "schedule/access_pattern.h"
#include "schedule/cpu_schedule.h"

namespace flyback {

class BodyWriter {
 public:
  BodyWriter(const Kernel& kernel, const CpuSchedule& schedule, CodeWriter& code);

  // Opens and closes a block. What is computed in it is forgotten when it closes.
  template <class... Parts>
  void open(const Parts&... parts) {
    code_.open(parts...);
    scopes_.push_back(scopes_.back());
    scopes_.back().first_value = values_.size();
  }
  void close();

  // From here to the end of the block, a variable holds the axis.
  void enter_axis(int axis) { scopes_.back().axes |= axis_bit(axis); }
  // From here to the end of the block, only `count` lanes are in use.
  void enter_tail(const std::string& count);
  [[nodiscard]] bool in_tail() const { return scopes_.back().is_tail; }

  // Computes `needs` and all that leads to them.
  void compute(const std::vector<int>& needs);
  // Computes as much of that as the open loops and the finished passes allow.
  void hoist(const std::vector<int>& needs);
  // The values that have yet to be computed for `needs`, in order. A Reduce's operands are not among them.
  [[nodiscard]] std::vector<int> missing(const std::vector<int>& needs) const;
  void define(int instr, const std::string& text);

  // Makes a write whose inputs have been computed.
  void write(int number);

  [[nodiscard]] bool is_vector(int instr) const { return schedule_.lanes > 1 && !lanes_.is_uniform(instr); }
  [[nodiscard]] bool in_vector_loop() const;
  [[nodiscard]] const Dependence& dependence() const { return dependence_; }
  [[nodiscard]] const Lanes& lanes() const { return lanes_; }

  [[nodiscard]] static std::string type_name(DType type, bool as_vector);
  [[nodiscard]] std::string type_of(int instr) const { return type_name(schedule_.held[instr], is_vector(instr)); }
  [[nodiscard]] std::string value(int instr, DType type, bool as_vector) const;
  [[nodiscard]] std::string index(const Expr& index) const;  // in the first lane
  [[nodiscard]] std::string index(const Expr& index, DType type, bool as_vector) const;
  [[nodiscard]] std::string address(int buffer, const Expr& index) const;

  // The struct in reduce.h that combines two values.
  static const char* operation_name(Reduction reduction);
  // The type in which a Reduce or Scan accumulates.
  [[nodiscard]] DType accumulated_type(int instr) const;

 private:
  struct Scope {
    std::size_t first_value = 0;
    AxisSet axes = 0;
    bool is_tail = false;
  };

  void emit(int instr);
  void emit_check(int instr);
  void check_bare_divisor(int instr);
  [[nodiscard]] std::string apply(int instr) const;
  [[nodiscard]] std::string convert(int instr) const;
  [[nodiscard]] std::string load(int instr) const;
  [[nodiscard]] std::string scalar_leaf(const Atom& atom) const;
  [[nodiscard]] std::string vector_index(const Expr& index) const;
  [[nodiscard]] std::string vector_test(const Expr& test) const;
  [[nodiscard]] std::string scattered_places(int buffer, const Expr& index) const;
  [[nodiscard]] std::string uniform_condition(const std::vector<Expr>& guard) const;
  [[nodiscard]] std::string lane_mask(const std::vector<Expr>& guard) const;
  [[nodiscard]] std::string whole_vector_condition(const std::vector<Expr>& guard) const;
  [[nodiscard]] std::string tile_address(const std::string& tile) const;

  const Kernel& kernel_;
  const CpuSchedule& schedule_;
  CodeWriter& code_;
  Dependence dependence_;
  Lanes lanes_;
  std::vector<Scope> scopes_{1};
  std::vector<int> values_;  // in the order of their definitions
  std::vector<bool> is_defined_;
};

}  // namespace flyback
