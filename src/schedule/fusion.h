#pragma once

#include "schedule/program.h"

namespace flyback {

// Joins each kernel with those whose results it reads, and with near ones that read the same data, most bytes saved
// first. Then drops the writes that nothing reads any more. Takes close to linear time.
void fuse(Program& program);

}  // namespace flyback
