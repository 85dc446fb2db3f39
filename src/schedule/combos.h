// Lets independent kernels share a launch.
#pragma once

#include "schedule/program.h"

namespace flyback {

// Moves the parts of each combo next to one another, and sets shares_launch on all but the first. No part writes memory
// that another uses, so any run of them is a combo too.
void form_combos(Program& program);

}  // namespace flyback
