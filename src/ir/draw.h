// Random numbers, as PyTorch's GPU kernels take them from a Philox4x32-10 stream. A draw is a pure function of an
// element's position, so computing it twice gives one value.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "ir/op.h"
#include "plan/expr.h"

namespace flyback {

enum class Distribution : std::uint8_t {
  Uniform,  // f32 or f64, in (0, 1]
  Normal,   // f32 or f64
  Integer,  // i64, in [0, range)
};

inline constexpr std::array<std::string_view, 3> kDistributions{"uniform", "normal", "integer"};

// Eager's grid has `threads` threads, each with a subsequence of its own, in blocks of four words. They take turns at
// runs of gcd(widest, count) positions. A run of one takes its thread's next value. A longer one starts a new block.
//
// The sizes are no indices: the host computes each, and a kernel gets all 64 bits of it.
struct Draw {
  Distribution distribution = Distribution::Uniform;
  int widest = 1;  // 1, 2, 4 or 8; above 1 only for a uniform f32
  std::int64_t range = 0;

  Expr seed;  // this and the next two are the results of a ReserveRandom
  Expr offset;
  Expr captured = -1;
  Expr skipped;  // how far the earlier draws of that reservation move the stream on
  Expr threads = 1;
  Expr count;
  Expr extent;  // eager draws in this way only while it fits in 32 bits

  friend bool operator==(const Draw&, const Draw&) = default;
};

struct DrawSize {
  std::string_view name;
  Expr Draw::* member;
};

inline constexpr std::array<DrawSize, 7> kDrawSizes{{{"seed", &Draw::seed},
                                                     {"offset", &Draw::offset},
                                                     {"captured", &Draw::captured},
                                                     {"skipped", &Draw::skipped},
                                                     {"threads", &Draw::threads},
                                                     {"count", &Draw::count},
                                                     {"extent", &Draw::extent}}};

inline bool same_draw(const Draw* a, const Draw* b) { return a == b || (a != nullptr && b != nullptr && *a == *b); }

// How many values of `type` a block of four words gives.
int values_per_block(const Draw& draw, DType type);

// Null if the draw can give `type`.
const char* draw_fault(const Draw* draw, DType type);

// As "uniform seed s0 offset s1 threads 256". What has its default value is left out.
std::string to_string(const Draw& draw);

// `size` evaluates an Expr. A GPU's sine and cosine are approximate, so its normal values differ in the last bits.
Scalar evaluate_draw(const Draw& draw, DType type, std::int64_t position,
                     const std::function<std::int64_t(const Expr&)>& size);

}  // namespace flyback
