// PyTorch's Bernoulli draws on the CPU, made with vectors. python/flyback/_bernoulli.py decides when they are used.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

void bind_bernoulli(nanobind::module_& module);

}  // namespace flyback
