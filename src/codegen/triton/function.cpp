#include "codegen/triton/function.h"

#include <algorithm>
#include <map>

#include "codegen/triton/reductions.h"
#include "codegen/triton/values.h"

namespace flyback::triton {
namespace {

using Form = TritonSchedule::Form;
using Kind = Parameter::Kind;

const char* stem_of(const Parameter& parameter) {
  switch (parameter.kind) {
    case Kind::Pointer: return parameter.written ? "out" : "in";
    case Kind::Scalar: return "scalar";
    case Kind::Faults: return "faults";
    case Kind::Reach: return nullptr;
    default: return "n";
  }
}

// What Triton is told. It gets the bits of a scalar that its versions pass in different ways.
Parameter as_formal(const Parameter& parameter) {
  if (parameter.kind == Kind::Faults) return {Kind::Pointer, DType::Int32, true, {}};
  if (parameter.kind != Kind::Scalar) return parameter;
  const DType dtype = parameter.dtype;
  if (dtype == DType::Float32 || dtype == DType::Float64) return {Kind::Real, dtype, false, {}};
  return {Kind::Size, is_half(dtype) ? DType::Int16 : dtype == DType::Bool ? DType::Int8 : dtype, false, {}};
}

Block block_of(const TritonSchedule& s) {
  if (s.form == Form::Pointwise) return {s.down_axis < 0 ? "" : "BLOCK", ""};
  return s.form == Form::Tiles ? Block{"ROWS", "COLUMNS"} : Block{"ROWS", "STEPS"};
}

class BodyWriter {
 public:
  BodyWriter(PythonWriter& code, const TritonSchedule& schedule, const Specialisation& parameters,
             const std::vector<std::string>& names)
      : code_(code),
        s_(schedule),
        index_type_(index_type_of(parameters)),
        values_(code, s_.kernel, parameters, names, block_of(s_)) {}

  void write(Code program) {
    const Block& block = values_.block();
    if (!block.down.empty()) code_.line(block.down, ": tl.constexpr = ", s_.down);
    if (!block.across.empty()) code_.line(block.across, ": tl.constexpr = ", s_.across);
    if (index_type_ == DType::Int64) program = cast(program, index_type_);
    if (s_.form == Form::Tiles) {
      place_tile(program);
    } else if (s_.down_axis >= 0) {
      place(s_.down_axis, program, s_.form == Form::Pointwise ? "index" : "row");
    }
    if (s_.kernel.has_reduced_axes()) return write_reduction(code_, values_, s_, index_type_);
    values_.store(s_.kernel.write_numbers(), [&](const Write&) { return block.dims(); });
  }

 private:
  // Names the coordinates of the block that is `number` along an axis.
  void place(int axis, const Code& number, const std::string& name) {
    const bool is_down = axis == s_.down_axis;
    const Block& block = values_.block();
    const Code side{is_down ? block.down : block.across};
    const Code coordinate{name, is_down ? kDown : kAcross};
    const char* turn = block.across.empty() ? "" : is_down ? "[:, None]" : "[None, :]";
    code_.line(name, " = ", infix(number, "*", side), " + tl.arange(0, ", side, ")", turn);
    const Expr& extent = s_.kernel.axes[axis].extent;
    Code mask;
    if (!is_multiple(extent, is_down ? s_.down : s_.across)) {
      mask = {s_.form == Form::Pointwise ? "inside" : concat("is_", name), coordinate.dims};
      code_.line(mask, " = ", infix(coordinate, "<", values_.index(extent)));
    }
    values_.place_axis(axis, coordinate, mask);
  }

  void place_tile(const Code& program) {
    code_.line("tile = ", program);
    Expr inner = 1;
    for (int axis = static_cast<int>(s_.kernel.axes.size()); axis-- > 0;) {
      Code number{"tile"};
      if (inner != 1) number = infix(number, "//", values_.index(inner));
      if (axis > 0) number = infix(number, "%", values_.index(s_.blocks_along(axis)));
      inner *= s_.blocks_along(axis);
      if (axis == s_.down_axis || axis == s_.across_axis) {
        place(axis, number, axis == s_.down_axis ? "row" : "column");
      } else {
        values_.place_axis(axis, values_.assign("outer", number), {});
      }
    }
  }

  PythonWriter& code_;
  const TritonSchedule& s_;
  DType index_type_;
  ValueWriter values_;
};

}  // namespace

std::vector<std::string> parameter_names(const Specialisation& parameters) {
  std::map<std::string, int> counts;
  std::vector<std::string> names;
  for (const Parameter& parameter : parameters) {
    const char* stem = stem_of(parameter);
    names.push_back(stem != nullptr ? concat(stem, counts[stem]++) : "");
  }
  return names;
}

DType index_type_of(const Specialisation& parameters) {
  return has_small_indices(parameters) ? DType::Int32 : DType::Int64;
}

void open_function(PythonWriter& code, const std::string& name, std::vector<std::string> formals) {
  std::erase(formals, "");
  code.line();
  code.line();
  code.line("@triton.jit");
  code.open("def ", name, "(", join(formals), ")");
}

void write_preamble(PythonWriter& code, const Specialisation& parameters, const std::vector<std::string>& names,
                    const std::string& schedule) {
  code.line("# ", schedule);
  if (has_small_indices(parameters)) return;
  for (std::size_t k = 0; k < parameters.size(); ++k) {
    if (parameters[k].kind == Kind::Size && parameters[k].passed_bytes() > 0)
      code.line(names[k], " = ", cast({names[k]}, DType::Int64));
  }
}

void write_function(PythonWriter& code, const std::string& name, const TritonSchedule& schedule,
                    const Specialisation& parameters, bool is_part) {
  const std::vector<std::string> names = parameter_names(parameters);
  std::vector<std::string> formals = names;
  if (is_part) formals.insert(formals.begin(), "program");
  open_function(code, name, std::move(formals));
  write_preamble(code, parameters, names, to_string(schedule));
  BodyWriter(code, schedule, parameters, names).write({is_part ? "program" : "tl.program_id(0)"});
  code.close();
}

TritonCall call_of(const Specialisation& parameters, const std::vector<LaunchArgument>& arguments) {
  const std::vector<std::string> names = parameter_names(parameters);
  TritonCall call;
  for (std::size_t k = 0; k < names.size(); ++k) call.arguments.push_back({names[k], parameters[k], arguments[k]});
  return call;
}

TritonSource make_module(const std::string& name, const std::string& functions, const TritonCall& call, int warps) {
  const auto uses = [&](const char* text) { return functions.find(text) != std::string::npos; };
  TritonSource source{name, "import triton\nimport triton.language as tl\n", {}, warps};
  if (uses("libdevice.")) source.text += "from triton.language.extra import libdevice\n";
  if (uses("fb.")) source.text += "\nfrom flyback.triton import helpers as fb\n";
  source.text += functions;
  source.asserts = uses("fb.check_index(");
  for (const TritonArgument& argument : call.arguments) {
    if (argument.parameter.kind != Kind::Reach)
      source.formals.push_back({argument.name, as_formal(argument.parameter)});
  }
  return source;
}

}  // namespace flyback::triton
