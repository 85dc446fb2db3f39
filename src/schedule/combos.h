// Lets independent kernels share a launch.
#pragma once

#include "schedule/program.h"

namespace flyback {

// Moves the parts of each combo next to one another, and sets shares_launch on all but the first. No part writes memory
// that another uses, so any run of them is a combo too. `frees_inputs` says that an input's memory goes back at its
// last use, as a saved activation's does.
void form_combos(Program& program, bool frees_inputs);

}  // namespace flyback
