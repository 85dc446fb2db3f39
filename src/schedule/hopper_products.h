// Which matrix products Hopper's template can take, and what a launch of it has to do.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "ops/templates.h"
#include "schedule/epilogues.h"
#include "schedule/product_schedule.h"
#include "schedule/specialise.h"

namespace flyback {

// An epilogue's first axis is the batch.
inline constexpr int kRowAxis = 1;
inline constexpr int kColumnAxis = 2;

// By instruction. The others are computed once for many rows.
std::vector<bool> varies_by_row(const Kernel& epilogue);

EpilogueCost cost_of_epilogue(const Kernel& epilogue);

// A batch of matrices as TMA sees it: rows of contiguous elements.
struct TmaMatrix {
  bool is_transposed = false;  // its memory runs along the first of the tensor's two last dims
  Expr batches;                // 1 if one matrix serves them all
  Expr rows;
  Expr columns;
  Expr batch_stride;  // in elements
  Expr row_stride;
};

TmaMatrix as_tma_matrix(const Layout& layout, DType dtype);

// The sizes that must be multiples of 16 for TMA to reach the tensor, given that its buffer is aligned.
std::vector<Expr> byte_offsets_of(const Layout& layout, DType dtype);

// Where the task's product goes, if all that its kernel does is to store it in contiguous rows.
std::optional<TensorRef> plain_store_of(const Task& task);
bool can_tma_store(const TensorRef& out, const Program& program, const Specialiser& known);

// For tasks that share a launch.
ProductWork work_of(std::span<const Task> tasks, const Program& program, const Specialiser& known);

ProductRules hopper_rules(const Program& program, const Specialiser& known, const Target& target, Templates templates,
                          const TimedProducts& timed);

}  // namespace flyback
