#include "codegen/triton/reductions.h"

#include <algorithm>

#include "codegen/triton/operations.h"
#include "ir/dependence.h"
#include "schedule/cuda_schedule.h"

namespace flyback::triton {
namespace {

constexpr Dims kWhole = kDown | kAcross;
// A thread with more of a row than this has no registers to spare for loads that are needed only later.
constexpr int kMostElementsToLoadEarly = 16;

Code of_rows(std::string_view function, const std::vector<Code>& arguments) {
  return {call(concat("fb.", function, "_of_rows"), arguments).text, kDown};
}

class ReductionWriter {
 public:
  ReductionWriter(PythonWriter& code, ValueWriter& values, const TritonSchedule& schedule, DType index_type)
      : code_(code),
        values_(values),
        s_(schedule),
        kernel_(schedule.kernel),
        length_(kernel_.axes[s_.across_axis].extent),
        index_type_(index_type),
        dependence_(kernel_) {}

  void write_resident() {
    place_steps("");
    std::vector<int> loads;
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      const Instr& instr = kernel_.body[id];
      if (instr.kind == InstrKind::Load && inputs_of(instr).empty()) loads.push_back(id);
      if (instr.kind == InstrKind::Scan) values_.defer(id, inputs_of(instr), [&] { return scanned(instr); });
      if (instr.kind != InstrKind::Reduce) continue;
      values_.defer(id, inputs_of(instr), [&] {
        std::vector<Code> operands{values_.spread(operand(instr), kWhole)};
        if (gives_position(instr.reduction)) operands.push_back(position(instr));
        return of_rows(to_string(instr.reduction), operands);
      });
    }
    if (s_.down * s_.across <= kMostElementsToLoadEarly * 32 * s_.warps) values_.compute(loads);
    store([](const Write&) { return true; });
  }

  void write_looped() {
    exp_sums_ = exp_sums_of(kernel_);
    spreads_ = spreads_of(kernel_);
    for (int pass = 0; pass < dependence_.passes(); ++pass) write_pass(pass);
    store([&](const Write& write) { return !dependence_.varies_in_pass(write); });
  }

 private:
  // What a loop does for a Reduce, once the operands are at hand.
  using Step = std::function<void()>;

  void place_steps(const std::string& start) {
    const Code lanes{concat("tl.arange(0, ", values_.block().across, ")[None, :]"), kAcross};
    const Code step{"step", kAcross};
    const bool widens = start.empty() && index_type_ == DType::Int64;
    code_.line(step, " = ", widens ? cast(lanes, index_type_) : start.empty() ? lanes : infix({start}, "+", lanes));
    const bool fits = s_.resident ? length_ == s_.across : is_multiple(length_, s_.across);
    if (!fits) code_.line("in_row = ", infix(step, "<", values_.index(length_)));
    values_.place_axis(s_.across_axis, step, fits ? Code() : Code{"in_row", kAcross});
  }

  template <class Chosen>
  [[nodiscard]] std::vector<int> writes_that(const Chosen& chosen) const {
    std::vector<int> numbers = kernel_.write_numbers();
    std::erase_if(numbers, [&](int number) { return !chosen(kernel_.writes[number]); });
    return numbers;
  }

  template <class Chosen>
  void store(const Chosen& chosen) {
    values_.store(writes_that(chosen),
                  [&](const Write& write) { return dependence_.varies_in_pass(write) ? kWhole : kDown; });
  }

  [[nodiscard]] DType operand_type(const Instr& instr) const { return kernel_.body[instr.operands[0]].type; }

  [[nodiscard]] Code or_beyond_row(const Code& x, const Scalar& other, DType type) const {
    const Code inside = values_.mask(kAcross);
    return inside.empty() ? x : call("tl.where", {inside, x, bare_literal(other, type)});
  }

  [[nodiscard]] Code operand(const Instr& reduce) const {
    const DType type = operand_type(reduce);
    return or_beyond_row(values_.value(reduce.operands[0]), identity(reduce.reduction, type), type);
  }

  Code position(const Instr& reduce) {
    Code at = values_.index(reduce.index);
    if (at.dims == 0) at = cast(at, index_type_);
    return values_.spread(or_beyond_row(at, identity(Reduction::Min, index_type_), index_type_), kWhole);
  }

  // What lies beyond the row comes last, so it needs no mask.
  [[nodiscard]] Code scanned(const Instr& scan) const {
    return call(concat("fb.running_", scan.reduction), {values_.spread(values_.value(scan.operands[0]), kWhole)});
  }

  Code accumulator(const std::string& stem, const Scalar& start, DType type, Dims dims = kWhole) {
    return values_.assign(stem, {filled(values_.block().shape(dims), start, type), dims});
  }

  // Each lane keeps a total of its own, and they meet after the loop.
  Step start_reduction(int id) {
    const Instr& instr = kernel_.body[id];
    const DType type = operand_type(instr);
    const Code total = accumulator(gives_position(instr.reduction) ? "best" : concat("lane_", instr.reduction),
                                   identity(instr.reduction, type), type);
    std::vector<Code> totals{total};
    Step step = [this, &instr, total, type] {
      code_.line(total, " = ", binary(op_of(instr.reduction), type, total, operand(instr)));
    };
    if (gives_position(instr.reduction)) {
      const Code at = totals.emplace_back(accumulator("best_at", identity(Reduction::Min, index_type_), index_type_));
      step = [this, &instr, total, at] {
        const char* function = instr.reduction == Reduction::ArgMax ? "fb.first_greatest" : "fb.first_least";
        const Code next = call(function, {total, at, operand(instr), position(instr)});
        code_.line(total, ", ", at, " = ", next);
      };
    } else if (exp_sums_.contains(id)) {
      step = start_exp_sum(id, total);
    } else if (spreads_.contains(id)) {
      step = [add = step, spread = start_spread(id)] {
        add();
        spread();
      };
    }
    values_.defer(id, {}, [&instr, totals] { return of_rows(to_string(instr.reduction), totals); });
    return step;
  }

  Step start_exp_sum(int max, const Code& top) {
    const Code sum = accumulator("exp_sum", 0.0, DType::Float32);
    values_.defer(exp_sums_.at(max), {max}, [=, this] { return of_rows("exp_sum", {top, sum, values_.value(max)}); });
    return [=, this] {
      code_.line(top, ", ", sum, " = ", call("fb.exp_sum_step", {top, sum, operand(kernel_.body[max])}));
    };
  }

  Step start_spread(int total) {
    const std::vector<Instr>& body = kernel_.body;
    const int squares = spreads_.at(total);
    const int centre = body[body[body[squares].operands[0]].operands[0]].operands[1];
    const Code mean = accumulator("mean", 0.0, DType::Float32);
    const Code spread = accumulator("spread", 0.0, DType::Float32);
    values_.defer(squares, {centre}, [=, this] {
      return of_rows("welford", {mean, spread, values_.index(length_), values_.value(centre)});
    });
    return [=, this] {
      const Code count{concat("start // ", values_.block().across, " + 1")};
      const Code inside = values_.mask(kAcross);
      const Code x = values_.value(kernel_.body[total].operands[0]);
      code_.line(mean, ", ", spread, " = ",
                 call("fb.welford_step", {mean, spread, x, count, inside.empty() ? Code{"True"} : inside}));
    };
  }

  void start_scan(int id) {
    const Instr& instr = kernel_.body[id];
    const Code carry = accumulator("carry", identity(instr.reduction, instr.type), instr.type, kDown);
    values_.defer(id, inputs_of(instr), [this, &instr, carry] {
      const Code own = scanned(instr);
      return is_single_op(instr.reduction) ? binary(op_of(instr.reduction), instr.type, carry, own)
                                           : call("fb.log_add_exp", {carry, own});
    });
    carries_.emplace_back(id, carry);
  }

  [[nodiscard]] bool rides_along(int id) const {
    const auto has_it = [&](const std::map<int, int>& riders) {
      return std::ranges::any_of(riders, [&](const auto& pair) { return pair.second == id; });
    };
    return has_it(exp_sums_) || has_it(spreads_);
  }

  void write_pass(int pass) {
    const auto is_now = [&](const Write& write) {
      return dependence_.varies_in_pass(write) && dependence_.depth(write) == pass;
    };
    std::vector<int> reductions;
    std::vector<int> operands;
    for (int id = 0; id < std::ssize(kernel_.body); ++id) {
      if (kernel_.body[id].kind == InstrKind::Scan) start_scan(id);
      if (kernel_.body[id].kind != InstrKind::Reduce || dependence_.depth(id) != pass + 1 || rides_along(id)) continue;
      reductions.push_back(id);
      std::ranges::copy(inputs_of(kernel_.body[id]), std::back_inserter(operands));
    }
    std::vector<int> roots = operands;
    for (const int number : writes_that(is_now)) {
      std::ranges::copy(inputs_of(kernel_.writes[number]), std::back_inserter(roots));
    }
    if (roots.empty()) return;
    values_.compute(roots, [&](int id) { return !dependence_.varies_in_pass(id); });
    std::vector<Step> steps;
    for (const int id : reductions) steps.push_back(start_reduction(id));

    const Code length = values_.index(length_);
    code_.open("for start in range(0, ", index_type_ == DType::Int64 ? cast(length, index_type_) : length, ", ",
               values_.block().across, ")");
    values_.scoped([&] {
      place_steps("start");
      values_.compute(operands);
      for (const Step& step : steps) step();
      store(is_now);
      for (const auto& [scan, carry] : carries_) code_.line(carry, " = fb.last_of_rows(", values_.value(scan), ")");
    });
    code_.close();
  }

  PythonWriter& code_;
  ValueWriter& values_;
  const TritonSchedule& s_;
  const Kernel& kernel_;
  const Expr& length_;
  DType index_type_;
  Dependence dependence_;
  std::map<int, int> exp_sums_;  // these two by the Reduce that they ride along with
  std::map<int, int> spreads_;
  std::vector<std::pair<int, Code>> carries_;
};

}  // namespace

void write_reduction(PythonWriter& code, ValueWriter& values, const TritonSchedule& schedule, DType index_type) {
  ReductionWriter writer(code, values, schedule, index_type);
  schedule.resident ? writer.write_resident() : writer.write_looped();
}

}  // namespace flyback::triton
