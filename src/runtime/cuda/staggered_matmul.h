// A large product whose rows are not a multiple of 16 bytes long, such as the logits of a vocabulary of 50,257.
//
// cuBLASLt's fast kernels need every row of the result to start at a multiple of 16 bytes and be a multiple long; on
// Hopper its others are eight times slower. But every eighth row is misaligned alike, so each such set of rows is an
// aligned product once a few columns are left off both ends. Two narrow products then fill the ends in.
#pragma once

#include <functional>

#include "runtime/cuda/matmul.h"

namespace flyback {

bool is_worth_staggering(const MatMulOperands& whole);

// Calls `multiply` on parts that together write all of the result.
void stagger(const MatMulOperands& whole, const std::function<void(const MatMulOperands&)>& multiply);

}  // namespace flyback
