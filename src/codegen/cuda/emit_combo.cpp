// A GPU combo. Its parameters are a table with a column for each parameter of each function, in which a block looks up
// the row of its part. So the code has one call for each function, however many parts there are.
#include <algorithm>

#include "codegen/c_text.h"
#include "codegen/combo.h"
#include "codegen/cuda/region.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr Parameter kBlockCount{Parameter::Kind::Size, DType::Int32, false, {}};
// A larger grid would gain little by starting early, and its waiting blocks would crowd the kernel ahead of it.
constexpr std::int64_t kMostEarlyBlocksEach = 4;  // multiprocessor

std::string type_of(const Parameter& p) {
  switch (p.kind) {
    case Parameter::Kind::Pointer: return concat(p.written ? "" : "const ", cuda::type_name(p.dtype), "*");
    case Parameter::Kind::Faults: return "fb::i32*";
    case Parameter::Kind::Size: return p.passed_bytes() == 4 ? "fb::i32" : "fb::i64";
    default: return cuda::type_name(p.dtype);
  }
}

class ComboWriter {
 public:
  ComboWriter(std::span<const ComboFunction> functions, const std::string& name, const Target& target)
      : functions_(functions), target_(target) {
    combo_.code = {name, Device::Cuda, {}, kComboThreads, {}};
    for (const ComboFunction& function : functions) {
      for (const ComboFunction::Part& part : function.parts) blocks_.push_back(part.work);
    }
  }

  EmittedCombo write() && {
    const std::string& name = combo_.code.name;
    const std::vector<std::string> dealing = are_alike_in_size(blocks_) ? deal_round_robin() : deal_by_ranges();
    std::vector<std::string> calls;
    std::size_t first = 0;
    for (const ComboFunction& function : functions_) {
      const std::size_t end = first + function.parts.size();
      const std::string test = end < blocks_.size() ? concat("if (part < ", end, ") ") : "";
      calls.push_back(concat(test, "return ", call(function, first == 0 ? "part" : concat("part - ", first)), ";"));
      first = end;
    }
    FLYBACK_ASSERT(bytes_ <= kMostParameterBytes, name, " has ", bytes_, " bytes of parameters");
    combo_.code.needs.starts_early =
        target_.compute_capability >= 90 && combo_.launch.work.hint() <= kMostEarlyBlocksEach * target_.multiprocessors;

    CodeWriter code;
    code.line("#include \"flyback/combo.cuh\"");
    code.line();
    code.line("extern \"C\" __global__ void __launch_bounds__(", kComboThreads, ")");
    code.open(name, "(\n    ", join(declared_, ",\n    "), ")");
    code.line("FB_PARAMETER_TABLE(table, ", name, ");");
    for (const std::string& line : dealing) code.line(line);
    if (combo_.code.needs.starts_early) code.line("fb::wait_for_earlier_kernels();");
    if (!idle_.empty()) code.line("if (", idle_, ") return;");
    for (const std::string& line : calls) code.line(line);
    code.close();
    combo_.source = concat(joined_sources(functions_), '\n', code.text());
    return std::move(combo_);
  }

 private:
  // Returns where the column starts, in bytes.
  int add_column(const Parameter& parameter, std::span<const LaunchArgument> arguments) {
    combo_.code.parameters.insert(combo_.code.parameters.end(), arguments.size(), parameter);
    combo_.launch.arguments.insert(combo_.launch.arguments.end(), arguments.begin(), arguments.end());
    const int width = parameter.passed_bytes();
    if (width == 0) return bytes_;
    const int start = (bytes_ + width - 1) / width * width;
    bytes_ = start + width * static_cast<int>(arguments.size());
    declared_.push_back(join(arguments, ", ", [&](const LaunchArgument&) { return type_of(parameter); }));
    return start;
  }

  // Adds a column, or one entry if all its rows are equal, and returns the code that reads it.
  std::string look_up(const Parameter& parameter, std::vector<LaunchArgument> column, const std::string& row) {
    const bool is_uniform = std::ranges::all_of(column, [&](const LaunchArgument& argument) {
      return argument.buffer == column[0].buffer && argument.value == column[0].value;
    });
    if (is_uniform) column.resize(1);
    return concat("table.get<", type_of(parameter), ">(", add_column(parameter, column), is_uniform ? "" : ", " + row,
                  ")");
  }

  std::string call(const ComboFunction& function, const std::string& row) {
    std::string text = qualified_name(function) + "(block";
    for (std::size_t k = 0; k < function.parameters.size(); ++k) {
      std::vector<LaunchArgument> column;
      column.reserve(function.parts.size());
      for (const ComboFunction::Part& part : function.parts) column.push_back(part.arguments[k]);
      const std::string argument = look_up(function.parameters[k], std::move(column), row);
      if (function.parameters[k].passed_bytes() > 0) text += ", " + argument;
    }
    return text + ")";
  }

  std::vector<std::string> deal_round_robin() {
    combo_.dealing = "dealt round-robin";
    const Expr most = std::ranges::max(blocks_, {}, &Expr::constant);
    combo_.launch.work = most * std::ssize(blocks_);
    if (std::ranges::count(blocks_, most) < std::ssize(blocks_)) {
      std::vector<LaunchArgument> counts;
      counts.reserve(blocks_.size());
      for (const Expr& count : blocks_) counts.push_back({-1, count});
      idle_ = concat("block >= table.get<fb::u32>(", add_column(kBlockCount, counts), ", part)");
    }
    return {
        concat("const fb::u32 part = blockIdx.x % ", blocks_.size(), ", block = blockIdx.x / ", blocks_.size(), ";")};
  }

  std::vector<std::string> deal_by_ranges() {
    combo_.dealing = "dealt by ranges";
    std::vector<LaunchArgument> starts;
    for (const Expr& count : blocks_) {
      starts.push_back({-1, combo_.launch.work});
      combo_.launch.work += count;
    }
    const int column = add_column(kBlockCount, starts);
    return {concat("const fb::u32 part = table.last_at_most<", blocks_.size(), ">(", column, ", blockIdx.x);"),
            concat("const fb::u32 block = blockIdx.x - table.get<fb::u32>(", column, ", part);")};
  }

  std::span<const ComboFunction> functions_;
  const Target& target_;
  std::vector<Expr> blocks_;  // by part
  EmittedCombo combo_;
  std::vector<std::string> declared_;
  std::string idle_;  // whether a block has nothing to do; empty if none ever is
  int bytes_ = 0;
};

}  // namespace

int parameter_bytes_of_part(const Specialisation& parameters) {
  int bytes = kBlockCount.passed_bytes();
  for (const Parameter& parameter : parameters) bytes += parameter.passed_bytes();
  return bytes;
}

EmittedCombo emit_cuda_combo(std::span<const ComboFunction> functions, const std::string& name, const Target& target) {
  return ComboWriter(functions, name, target).write();
}

}  // namespace flyback
