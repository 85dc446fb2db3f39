// Chooses each kernel's schedule by timing its candidates, and remembers the winners in the disk cache.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compile.h"

namespace flyback {

struct Stopwatch {
  // Names a device. A winner holds for all devices of one name.
  std::function<std::string(Device)> device_name;
  // As time_launches in runtime/timing.h. An Error from it leaves the kernel with its default schedule.
  std::function<std::vector<std::vector<double>>(const Plan& trial)> time;
};

// As compile. Each launch's schedule says what was chosen, and why.
Compiled compile_tuned(const AtenGraph& aten, const Facts& facts, CompileOptions options, const Stopwatch& stopwatch);

}  // namespace flyback
