// The function that finishes a tile of Hopper's matrix product.
#pragma once

#include <string>

#include "codegen/c_text.h"
#include "schedule/specialise.h"

namespace flyback::cuda {

// It takes a `const Product::Staged&`, and then the kernel's parameters.
void write_epilogue(CodeWriter& code, const std::string& name, const Specialised& epilogue);

}  // namespace flyback::cuda
