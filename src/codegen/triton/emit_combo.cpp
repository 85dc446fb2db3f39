// A combo in Triton: a function for each family of parts, and an entry point in which a program picks the arguments of
// its part and calls that function. So the code is built once for a family, however many parts it has.
#include <algorithm>
#include <utility>

#include "codegen/combo.h"
#include "codegen/triton/emit.h"
#include "codegen/triton/function.h"
#include "schedule/families.h"

namespace flyback {
namespace triton {
namespace {

constexpr Parameter kProgramCount{Parameter::Kind::Size, DType::Int32, false, {}};
// Triton adds up to two pointers of its own.
constexpr int kRoomForParameters = kMostParameterBytes - 24;
constexpr std::size_t kMostFunctions = 16;

// The members of a family that are in one launch.
struct Members {
  const Family* family = nullptr;
  std::size_t first = 0;
  std::size_t end = 0;
};

std::vector<std::vector<Members>> split_into_launches(const std::vector<Family>& families) {
  std::vector<std::vector<Members>> launches(1);
  int room = kRoomForParameters;
  for (const Family& family : families) {
    const int part_bytes = parameter_bytes_of_part(family.parameters);
    for (std::size_t next = 0; next < family.parts.size(); next = launches.back().back().end) {
      if (!launches.back().empty() && (room < part_bytes || launches.back().size() == kMostFunctions)) {
        launches.emplace_back();
        room = kRoomForParameters;
      }
      const std::size_t count = std::clamp<std::size_t>(room / part_bytes, 1, family.parts.size() - next);
      launches.back().push_back({&family, next, next + count});
      room -= static_cast<int>(count) * part_bytes;
    }
  }
  return launches;
}

class ComboWriter {
 public:
  ComboWriter(const std::vector<Members>& functions, const ComboNamer& name_of, const Target& target)
      : name_of_(name_of) {
    for (const auto& [family, first, end] : functions) {
      verify(family->kernel);
      const TritonSchedule schedule = schedule_as_triton_part(family->kernel, target);
      const std::vector<int> own(family->parts.begin() + first, family->parts.begin() + end);
      Function& function = functions_.emplace_back();
      function.name = name_of(concat("part", functions_.size() - 1), own);
      function.formals = parameter_names(family->parameters);
      function.first = parts_.size();
      write_function(code_, function.name, schedule, family->parameters, true);
      schedules_.push_back(concat(own.size(), " of ", schedule));
      for (std::size_t member = first; member < end; ++member) {
        const std::vector<LaunchArgument>& arguments = family->arguments[member];
        parts_.push_back(family->parts[member]);
        counts_.push_back(in_plan(schedule.programs, arguments));
        std::vector<int>& row = rows_.emplace_back();
        for (std::size_t k = 0; k < arguments.size(); ++k) row.push_back(pass(family->parameters[k], arguments[k]));
      }
      function.end = parts_.size();
    }
  }

  TritonCombo write() && {
    takes_turns_ = are_alike_in_size(counts_);
    const Expr programs = takes_turns_ ? deal_round_robin() : deal_by_ranges();
    TritonCall call = call_of(parameters_, arguments_);
    call.grid[0] = programs;
    for (const TritonArgument& argument : call.arguments) names_.push_back(argument.name);
    // The widest come first, so that none is padded.
    std::ranges::stable_sort(call.arguments, std::greater(),
                             [](const TritonArgument& argument) { return argument.parameter.passed_bytes(); });

    const std::string name = name_of_("combo", parts_);
    const std::string dealing = concat(parts_.size(), " parts dealt ", takes_turns_ ? "round-robin" : "by ranges");
    std::vector<std::string> formals;
    for (const TritonArgument& argument : call.arguments) formals.push_back(argument.name);
    open_function(code_, name, formals);
    code_.line("# ", dealing);
    if (takes_turns_) code_.line("part = tl.program_id(0) % ", parts_.size());
    code_.line("program = tl.program_id(0)", takes_turns_ ? concat(" // ", parts_.size()) : "");
    for (std::size_t f = 0; f < functions_.size(); ++f) write_branch(f);
    return {std::move(parts_),
            {make_module(name, code_.text(), call, kComboWarps), call, concat(dealing, ": ", join(schedules_, "; "))}};
  }

 private:
  struct Function {
    std::string name;
    std::vector<std::string> formals;
    std::size_t first = 0;  // of its parts
    std::size_t end = 0;
  };
  // A number of programs: a constant, or else an argument.
  struct Bound {
    std::int64_t constant = 0;
    int argument = -1;
  };

  // Parts share an argument where they can.
  int pass(const Parameter& parameter, const LaunchArgument& argument) {
    std::size_t k = 0;
    while (k < parameters_.size() && (parameters_[k] != parameter || arguments_[k].buffer != argument.buffer ||
                                      arguments_[k].value != argument.value))
      ++k;
    if (k == parameters_.size()) {
      parameters_.push_back(parameter);
      arguments_.push_back(argument);
    }
    return static_cast<int>(k);
  }

  void add_bound(const Expr& count) {
    bounds_.push_back(count.is_constant() ? Bound{count.constant()} : Bound{0, pass(kProgramCount, {-1, count})});
  }

  // A part's bound is how many programs it has, if that is not the same for all.
  Expr deal_round_robin() {
    const Expr most = std::ranges::max(counts_, {}, &Expr::constant);
    if (std::ranges::count(counts_, most) < std::ssize(counts_)) {
      for (const Expr& count : counts_) add_bound(count);
    }
    return most * std::ssize(counts_);
  }

  // A part's bound is its first program.
  Expr deal_by_ranges() {
    Expr total;
    for (const Expr& count : counts_) {
      add_bound(total);
      total += count;
    }
    return total;
  }

  [[nodiscard]] std::string bound(std::size_t part) const {
    return bounds_[part].argument < 0 ? concat(bounds_[part].constant) : names_[bounds_[part].argument];
  }

  // Whether a program belongs to a part that is before this one, or with `sign` ">=", to no such part.
  [[nodiscard]] std::string compared_to(std::size_t part, const char* sign) const {
    return takes_turns_ ? concat("part ", sign, ' ', part) : concat("program ", sign, ' ', bound(part));
  }

  void write_branch(std::size_t number) {
    const Function& function = functions_[number];
    if (number + 1 < functions_.size()) {
      code_.open(number == 0 ? "if " : "elif ", compared_to(function.end, "<"));
    } else if (number > 0) {
      code_.open("else");
    }
    // Triton wants a name to have one type in all branches, so each has names of its own.
    std::vector<std::string> variables;
    std::vector<std::vector<std::string>> choices(function.end - function.first);
    const auto choose = [&](const std::string& formal, const auto& text_of) -> std::string {
      bool differs = false;
      for (std::size_t part = function.first; part < function.end; ++part)
        differs |= text_of(part) != text_of(function.first);
      if (!differs) return text_of(function.first);
      for (std::size_t k = 0; k < choices.size(); ++k) choices[k].push_back(text_of(function.first + k));
      return variables.emplace_back(concat("part", number, '_', formal));
    };
    const std::string limit =
        bounds_.empty() ? "0" : choose(takes_turns_ ? "count" : "first", [&](std::size_t part) { return bound(part); });
    std::vector<std::string> arguments{takes_turns_ || limit == "0" ? "program" : "program - " + limit};
    for (std::size_t k = 0; k < function.formals.size(); ++k) {
      if (!function.formals[k].empty())
        arguments.push_back(choose(function.formals[k], [&](std::size_t part) { return names_[rows_[part][k]]; }));
    }
    for (std::size_t k = 0; k < choices.size() && !variables.empty(); ++k) {
      if (k > 0) code_.open("if ", compared_to(function.first + k, takes_turns_ ? "==" : ">="));
      code_.line(variables.size() == 1 ? concat(variables[0], " = ", choices[k][0])
                                       : concat('(', join(variables), ") = (", join(choices[k]), ')'));
      if (k > 0) code_.close();
    }
    const bool may_idle = takes_turns_ && !bounds_.empty();
    if (may_idle) code_.open("if program < ", limit);
    code_.line(function.name, '(', join(arguments), ')');
    if (may_idle) code_.close();
    if (functions_.size() > 1) code_.close();
  }

  const ComboNamer& name_of_;
  PythonWriter code_;
  std::vector<Function> functions_;
  std::vector<std::string> schedules_;
  bool takes_turns_ = false;

  // By part.
  std::vector<int> parts_;
  std::vector<Expr> counts_;
  std::vector<std::vector<int>> rows_;  // the combo's argument for each of its function's parameters
  std::vector<Bound> bounds_;

  // By argument of the combo.
  Specialisation parameters_;
  std::vector<LaunchArgument> arguments_;
  std::vector<std::string> names_;
};

}  // namespace
}  // namespace triton

std::vector<TritonCombo> emit_triton_combos(const std::vector<Specialised>& parts, const ComboNamer& name_of,
                                            const Target& target) {
  const std::vector<Family> families = find_families(parts);
  std::vector<TritonCombo> combos;
  for (const auto& functions : triton::split_into_launches(families)) {
    combos.push_back(triton::ComboWriter(functions, name_of, target).write());
  }
  return combos;
}

}  // namespace flyback
