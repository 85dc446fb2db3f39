#include "runtime/cpu/product.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>

#include "runtime/cpu/libraries.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/openmp.h"
#include "runtime/scratch_memory.h"
#include "support/error.h"
#include "support/rounding.h"

namespace flyback {
namespace {

constexpr double kLeastWorkPerThread = 1 << 18;  // in multiply-adds: about 7 microseconds
constexpr double kWorkPerElementRead = 8;        // what a product with few rows is bound by
constexpr std::int64_t kColumnStep = 16;         // a cache line, so that no two threads write to one

// sgemm reads a `b` that is stored by rows in narrow strips, at half its speed if the rows lie a whole number of
// pages apart and so compete for one set of the cache. Such a matrix is copied first, a panel at a time.
constexpr std::int64_t kPanelDepth = 256;
constexpr std::int64_t kPanelColumns = 240;
constexpr std::int64_t kLeastRowsForPanels = 32;
constexpr std::int64_t kPageFloats = 1024;

// One row times long columns is bound by memory, which delivers far-apart streams faster than the neighbouring columns
// that sgemm reads: the logits of a language model take a quarter less time.
constexpr std::int64_t kStreams = 4;
constexpr std::int64_t kLeastFloatsForStreams = 1 << 18;  // more than an L2 cache holds

struct Matrix {
  float* data;
  std::int64_t batch_stride;
  std::int64_t leading;
  bool by_columns;

  // The matrix whose first element is at this place.
  [[nodiscard]] Matrix from(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    const std::int64_t offset = by_columns ? column * leading + row : row * leading + column;
    return {data + batch * batch_stride + offset, 0, leading, by_columns};
  }
};

// The stride of a dim of size 1 can be anything, so it is never passed on.
Matrix matrix_of(const TensorInfo& tensor) {
  FLYBACK_ASSERT(tensor.dtype == DType::Float32, "oneDNN cannot multiply ", tensor.dtype);
  const std::size_t rank = tensor.sizes.size();
  const std::int64_t rows = tensor.sizes[rank - 2];
  const std::int64_t columns = tensor.sizes[rank - 1];
  const std::int64_t row_stride = rows == 1 ? columns : tensor.strides[rank - 2];
  const std::int64_t column_stride = columns == 1 ? rows : tensor.strides[rank - 1];
  const bool by_rows = (columns == 1 || column_stride == 1) && row_stride >= columns;
  FLYBACK_ASSERT(by_rows || ((rows == 1 || row_stride == 1) && column_stride >= rows),
                 "oneDNN cannot take a matrix of sizes [", join(tensor.sizes), "] with strides [", join(tensor.strides),
                 "]");
  return {reinterpret_cast<float*>(tensor.data), rank == 3 ? tensor.strides[0] : 0,
          by_rows ? row_stride : column_stride, !by_rows};
}

struct Product {
  Matrix out;
  Matrix a;
  Matrix b;
  const float* bias;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;

  [[nodiscard]] bool wants_panels() const {
    return !b.by_columns && rows >= kLeastRowsForPanels && b.leading % kPageFloats == 0;
  }
  [[nodiscard]] bool wants_streams() const {
    return rows == 1 && !a.by_columns && b.by_columns && columns * depth >= kLeastFloatsForStreams;
  }
};

// Ignores the bias.
OneDnn::Status sgemm(const Product& product, bool adds) {
  const auto& [out, a, b, bias, rows, columns, depth] = product;
  return onednn().sgemm(a.by_columns ? 'T' : 'N', b.by_columns ? 'T' : 'N', rows, columns, depth, 1, a.data, a.leading,
                        b.data, b.leading, adds ? 1 : 0, out.data, out.leading);
}

using Lanes = float __attribute__((vector_size(16)));

Lanes load(const float* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof(lanes));
  return lanes;
}

void multiply_in_streams(const Product& tile) {
  const auto& [out, a, b, bias, rows, columns, depth] = tile;
  const std::int64_t spacing = divide_up(columns, kStreams);
  for (std::int64_t first = 0; first < spacing; ++first) {
    std::array<const float*, kStreams> streams{};
    for (std::int64_t stream = 0; stream < kStreams; ++stream) {
      streams[stream] = b.from(0, 0, std::min(first + stream * spacing, columns - 1)).data;
    }
    std::array<Lanes, kStreams> sums{};
    std::int64_t at = 0;
    for (; at + 8 <= depth; at += 8) {
      const Lanes low = load(a.data + at);
      const Lanes high = load(a.data + at + 4);
#pragma GCC unroll 4
      for (std::int64_t stream = 0; stream < kStreams; ++stream) {
        sums[stream] += low * load(streams[stream] + at) + high * load(streams[stream] + at + 4);
      }
    }
    for (std::int64_t stream = 0, column = first; column < columns; ++stream, column += spacing) {
      float sum = (sums[stream][0] + sums[stream][1]) + (sums[stream][2] + sums[stream][3]);
      for (std::int64_t rest = at; rest < depth; ++rest) sum += a.data[rest] * streams[stream][rest];
      out.data[column] = bias != nullptr ? sum + bias[column] : sum;
    }
  }
}

// `panel` may be null.
OneDnn::Status multiply_tile(const Product& tile, float* panel) {
  const auto& [out, a, b, bias, rows, columns, depth] = tile;
  if (tile.wants_streams()) {
    multiply_in_streams(tile);
    return OneDnn::kSuccess;
  }
  if (bias != nullptr) {
    for (std::int64_t row = 0; row < rows; ++row) std::copy_n(bias, columns, out.from(0, row, 0).data);
  }
  if (panel == nullptr) return sgemm(tile, bias != nullptr);
  for (std::int64_t column = 0; column < columns; column += kPanelColumns) {
    const std::int64_t width = std::min(kPanelColumns, columns - column);
    for (std::int64_t top = 0; top < depth; top += kPanelDepth) {
      const std::int64_t height = std::min(kPanelDepth, depth - top);
      for (std::int64_t row = 0; row < height; ++row) {
        std::copy_n(b.from(0, top + row, column).data, width, panel + row * kPanelColumns);
      }
      const Matrix copied{panel, 0, kPanelColumns, false};
      const Product part{out.from(0, 0, column), a.from(0, 0, top), copied, nullptr, rows, width, height};
      const OneDnn::Status status = sgemm(part, bias != nullptr || top > 0);
      if (status != OneDnn::kSuccess) return status;
    }
  }
  return OneDnn::kSuccess;
}

// Shares tiles of the result among threads. Inside a parallel region, sgemm stays on the thread that calls it.
class TiledProduct {
 public:
  TiledProduct(const Product& whole, std::int64_t batch) : whole_(whole), batch_(batch) {
    const double work = std::max<double>(whole.rows, kWorkPerElementRead) * whole.columns * whole.depth * batch;
    workers_ = static_cast<std::int64_t>(std::clamp<double>(work / kLeastWorkPerThread, 1, openmp().threads()));
    cut(batch >= 4 * workers_ ? 1 : workers_ / std::gcd(workers_, batch));
  }

  void run(Host& host) {
    const std::int64_t panel_floats = whole_.wants_panels() ? workers_ * kPanelDepth * kPanelColumns : 0;
    const ScratchMemory panels(host, Device::Cpu, panel_floats * bytes_of(DType::Float32));
    panels_ = reinterpret_cast<float*>(panels.data());
    const auto body = [](std::int64_t begin, std::int64_t end, void* self) {
      for (std::int64_t worker = begin; worker < end; ++worker) static_cast<TiledProduct*>(self)->work(worker);
    };
    openmp_parallel_for(workers_, 1, body, this);
    OneDnn::check(failure_, "multiply matrices");
  }

 private:
  // Cuts each matrix into at most `parts` tiles. The squarest read the least.
  void cut(std::int64_t parts) {
    tile_rows_ = whole_.rows;
    tile_columns_ = whole_.columns;
    for (std::int64_t down = 1; down <= parts; ++down) {
      if (parts % down != 0) continue;
      const std::int64_t rows = divide_up(whole_.rows, down);
      const std::int64_t columns = divide_up(whole_.columns, parts / down * kColumnStep) * kColumnStep;
      if (rows + columns >= tile_rows_ + tile_columns_) continue;
      tile_rows_ = rows;
      tile_columns_ = columns;
    }
  }

  void work(std::int64_t worker) {
    const auto& [out, a, b, bias, rows, columns, depth] = whole_;
    const std::int64_t down = divide_up(rows, tile_rows_);
    const std::int64_t across = divide_up(columns, tile_columns_);
    const std::int64_t tiles = batch_ * down * across;
    float* panel = panels_ != nullptr ? panels_ + worker * kPanelDepth * kPanelColumns : nullptr;
    for (std::int64_t index = tiles * worker / workers_; index < tiles * (worker + 1) / workers_; ++index) {
      const std::int64_t batch = index / across / down;
      const std::int64_t row = index / across % down * tile_rows_;
      const std::int64_t column = index % across * tile_columns_;
      const Product tile{out.from(batch, row, column),
                         a.from(batch, row, 0),
                         b.from(batch, 0, column),
                         bias != nullptr ? bias + column : nullptr,
                         std::min(tile_rows_, rows - row),
                         std::min(tile_columns_, columns - column),
                         depth};
      const OneDnn::Status status = multiply_tile(tile, panel);
      if (status != OneDnn::kSuccess) failure_ = status;
    }
  }

  Product whole_;
  std::int64_t batch_;
  std::int64_t workers_ = 1;
  std::int64_t tile_rows_ = 0;
  std::int64_t tile_columns_ = 0;
  float* panels_ = nullptr;
  std::atomic<OneDnn::Status> failure_ = OneDnn::kSuccess;
};

}  // namespace

void multiply_on_cpu(Host& host, const TensorInfo& out, const TensorInfo& a, const TensorInfo& b,
                     const TensorInfo* bias) {
  if (std::ranges::count(out.sizes, 0) != 0) return;
  const std::size_t rank = out.sizes.size();
  Product whole{matrix_of(out),      matrix_of(a),
                matrix_of(b),        bias != nullptr ? reinterpret_cast<const float*>(bias->data) : nullptr,
                out.sizes[rank - 2], out.sizes[rank - 1],
                a.sizes[rank - 1]};
  FLYBACK_ASSERT(!whole.out.by_columns, "the rows of a product must be contiguous");
  std::int64_t batch = rank == 3 ? out.sizes[0] : 1;
  // A batch that shares `b` is one tall product if its rows are evenly spaced.
  const auto is_stacked = [&](const Matrix& matrix) {
    return !matrix.by_columns && matrix.batch_stride == whole.rows * matrix.leading;
  };
  if (whole.b.batch_stride == 0 && is_stacked(whole.a) && is_stacked(whole.out)) {
    whole.rows *= batch;
    batch = 1;
  }
  TiledProduct(whole, batch).run(host);
}

}  // namespace flyback
