// Which of a GPU kernel's accesses move a thread's lanes at once, and the lanes that make them cheapest.
#pragma once

#include <limits>
#include <vector>

#include "plan/specialisation.h"
#include "schedule/access_pattern.h"

namespace flyback {

inline constexpr int kMostLanes = 8;
inline constexpr int kWidestAccess = 16;  // bytes

// How many elements one instruction can move for this access: 0 if each lane must go alone.
int vector_piece(const Lanes& lanes, const Parameter& pointer, const Expr& index, const std::vector<Expr>& guard = {});

// Whether a load is better made as the two aligned vectors around it.
bool loads_unaligned(const Lanes& lanes, const Parameter& pointer, const Expr& index, const std::vector<Expr>& guard);

struct LaneChoice {
  int lanes = 1;
  Expr shift;  // a row's vectors start this many elements before it, where that aligns them
  double cost = std::numeric_limits<double>::infinity();  // roughly the memory instructions for each point
};

LaneChoice choose_lanes(const Kernel& kernel, const Specialisation& parameters, int axis);

}  // namespace flyback
