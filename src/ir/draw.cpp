#include "ir/draw.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "support/error.h"

namespace flyback {
namespace {

using Block = std::array<std::uint64_t, 4>;  // of 32-bit words

constexpr std::uint64_t kWord = 0xFFFFFFFF;
// From here on, the remainder of a single word would be too uneven.
constexpr std::int64_t kLeastWideRange = std::int64_t{1} << 28;

Block philox(std::uint64_t seed, std::uint64_t subsequence, std::uint64_t counter) {
  Block words{counter & kWord, counter >> 32, subsequence & kWord, subsequence >> 32};
  for (std::uint64_t round = 0; round < 10; ++round) {
    const std::uint64_t first = words[0] * 0xD2511F53;
    const std::uint64_t second = words[2] * 0xCD9E8D57;
    words = {((second >> 32) ^ words[1] ^ (seed + round * 0x9E3779B9)) & kWord, second & kWord,
             ((first >> 32) ^ words[3] ^ ((seed >> 32) + round * 0xBB67AE85)) & kWord, first & kWord};
  }
  return words;
}

double uniform(const Block& words, std::int64_t slot, DType type) {
  if (type == DType::Float32) return static_cast<float>(words[slot]) * 0x1p-32F + 0x1p-33F;
  return static_cast<double>(words[2 * slot] ^ (words[2 * slot + 1] << 21)) * 0x1p-53 + 0x1p-54;
}

}  // namespace

int values_per_block(const Draw& draw, DType type) {
  return type == DType::Float64 || draw.range >= kLeastWideRange ? 2 : 4;
}

const char* draw_fault(const Draw* draw, DType type) {
  if (draw == nullptr) return "the draw is missing";
  const bool counts = draw->distribution == Distribution::Integer;
  if (counts ? type != DType::Int64 : type != DType::Float32 && type != DType::Float64) {
    return "the result has the wrong type";
  }
  if (counts ? draw->range < 1 : draw->range != 0) return "the range does not suit the distribution";
  const int most = draw->distribution == Distribution::Uniform && type == DType::Float32 ? 8 : 1;
  if (draw->widest > most || !std::has_single_bit(static_cast<unsigned>(draw->widest))) return "the width is wrong";
  if (!std::ranges::all_of(kDrawSizes, [&](const DrawSize& size) { return (draw->*size.member).is_size(); })) {
    return "a size mentions a coordinate";
  }
  return nullptr;
}

std::string to_string(const Draw& draw) {
  const Draw usual;
  std::string text(kDistributions[static_cast<std::size_t>(draw.distribution)]);
  if (draw.range != usual.range) text += concat(" below ", draw.range);
  if (draw.widest != usual.widest) text += concat(" widest ", draw.widest);
  for (const auto& [name, member] : kDrawSizes) {
    if (draw.*member != usual.*member) text += concat(' ', name, ' ', draw.*member);
  }
  return text;
}

Scalar evaluate_draw(const Draw& draw, DType type, std::int64_t position,
                     const std::function<std::int64_t(const Expr&)>& size) {
  const std::int64_t threads = size(draw.threads);
  if (size(draw.captured) >= 0) throw InputError("the state of a captured draw is in a GPU's memory");
  if (threads < 1) throw InputError("a draw needs at least one thread");
  // Under a guard that fails, the position may be anything.
  position = std::max<std::int64_t>(position, 0);
  const std::int64_t width = std::gcd(size(draw.count), draw.widest);
  const std::int64_t per_block = values_per_block(draw, type);
  const std::int64_t turn = position / width / threads;
  const std::int64_t value = width == 1 ? turn : turn * std::max(width, per_block) + position % width;
  const std::uint64_t start = (static_cast<std::uint64_t>(size(draw.offset)) + size(draw.skipped)) / 4;
  const Block words = philox(size(draw.seed), position / width % threads, start + value / per_block);
  const std::int64_t slot = value % per_block;

  if (draw.distribution == Distribution::Uniform) return uniform(words, slot, type);
  if (draw.distribution == Distribution::Integer) {
    const std::uint64_t bits = per_block == 4 ? words[slot] : words[2 * slot] << 32 | words[2 * slot + 1];
    return static_cast<std::int64_t>(bits % static_cast<std::uint64_t>(draw.range));
  }
  const double radius = std::sqrt(-2 * std::log(uniform(words, slot / 2 * 2, type)));
  const double angle = 2 * std::numbers::pi * uniform(words, slot / 2 * 2 + 1, type);
  return convert(radius * (slot % 2 == 0 ? std::sin(angle) : std::cos(angle)), type);
}

}  // namespace flyback
