// A kernel as a Triton function, and the module around such functions.
#pragma once

#include <string>
#include <vector>

#include "codegen/triton/python_text.h"
#include "schedule/triton_schedule.h"
#include "triton/link.h"
#include "triton/toolchain.h"

namespace flyback::triton {

// "in0", "out1", "size2" and so on. A Reach has none.
std::vector<std::string> parameter_names(const Specialisation& parameters);

DType index_type_of(const Specialisation& parameters);

// The first lines of a body. With 64-bit indices they widen the sizes, which Triton's JIT would pass in 32 bits.
void write_preamble(PythonWriter& code, const Specialisation& parameters, const std::vector<std::string>& names,
                    const std::string& schedule);

// A whole function, of any form but Product. A part of a combo is given its program's number, ahead of the rest.
void write_function(PythonWriter& code, const std::string& name, const TritonSchedule& schedule,
                    const Specialisation& parameters, bool is_part);

void open_function(PythonWriter& code, const std::string& name, std::vector<std::string> formals);

// A call with each argument under its parameter's name, and no grid yet.
TritonCall call_of(const Specialisation& parameters, const std::vector<LaunchArgument>& arguments);

// The module that holds `functions`, for a call with these arguments.
TritonSource make_module(const std::string& name, const std::string& functions, const TritonCall& call, int warps);

}  // namespace flyback::triton
