// OpenMP's threads, and oneDNN's products and convolutions against plain loops.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <fstream>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "fakes/test_host.h"
#include "runtime/bounded_cache.h"
#include "runtime/cpu/libraries.h"
#include "runtime/cpu/openmp.h"
#include "support/files.h"

namespace flyback {
namespace {

// Small integers, so that sums are exact in any order.
struct Floats {
  Sizes sizes;
  Sizes strides;
  std::vector<float> values;

  Floats(Sizes its_sizes, Sizes its_strides) : sizes(std::move(its_sizes)), strides(std::move(its_strides)) {
    std::int64_t span = 1;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim)
      span += std::max<std::int64_t>(sizes[dim] - 1, 0) * strides[dim];
    std::minstd_rand random(span);
    values.resize(span);
    for (float& value : values) value = static_cast<float>(random() % 7) - 3;
  }

  TensorInfo info() {
    return {reinterpret_cast<std::byte*>(values.data()), DType::Float32, Device::Cpu, sizes, strides};
  }
};

class CpuLibraryTest : public testing::Test {
 protected:
  void SetUp() override {
    try {
      library_.emplace();
    } catch (const ToolchainError& error) {
      if (!std::string_view(error.what()).starts_with("cannot load")) throw;
      GTEST_SKIP() << error.what();
    }
  }

  std::optional<CpuLibrary> library_;
};

TEST(BoundedCacheTest, DropsWhatWasUsedLongestAgo) {
  BoundedCache<int, int> cache(2);
  std::vector<int> made;
  for (const int key : {1, 2, 1, 3, 1, 2}) {
    EXPECT_EQ(*cache.find(key, [&] { return std::make_shared<int>(made.emplace_back(key)); }), key);
  }
  EXPECT_EQ(made, (std::vector{1, 2, 3, 2}));
}

TEST_F(CpuLibraryTest, ThreadsCoverARangeOnceWithinTheirLimit) {
  struct Visits {
    std::vector<int> counts;
    std::atomic<int> calls = 0;
  };
  const auto visit = [](std::int64_t begin, std::int64_t end, void* context) {
    Visits& visits = *static_cast<Visits*>(context);
    ++visits.calls;
    for (std::int64_t at = begin; at < end; ++at) ++visits.counts[at];
  };
  const int usual = openmp().threads();
  for (const auto& [count, grain, calls] : {std::array{0, 1, 0}, {5, 5, 1}, {2, 1, 2}, {100, 60, 2}, {100, 1, 3}}) {
    const ThreadLimit limit(3);
    Visits visits{std::vector<int>(count)};
    openmp_parallel_for(count, grain, visit, &visits);
    EXPECT_EQ(visits.counts, std::vector<int>(count, 1));
    EXPECT_EQ(visits.calls, calls);
  }
  EXPECT_EQ(openmp().threads(), usual);
  EXPECT_THROW(ThreadLimit(-1), InputError);
}

// A batch of 0 stands for none.
Floats matrices(std::int64_t batch, std::int64_t rows, std::int64_t columns, bool by_columns, int gap, bool is_shared) {
  const std::int64_t leading = (by_columns ? rows : columns) + gap;
  const Sizes strides = by_columns ? Sizes{1, leading} : Sizes{leading, 1};
  if (batch == 0) return {{rows, columns}, strides};
  return {{batch, rows, columns}, {is_shared ? 0 : leading * (by_columns ? columns : rows), strides[0], strides[1]}};
}

float& element(Floats& matrix, std::int64_t batch, std::int64_t row, std::int64_t column) {
  const auto stride = matrix.strides.rbegin();
  return matrix.values[(batch > 0 ? batch * stride[2] : 0) + row * stride[1] + column * stride[0]];
}

TEST_F(CpuLibraryTest, MultipliesInEveryLayout) {
  const ThreadLimit limit(2);
  TestHost host;
  const std::vector<std::array<int, 4>> shapes{{0, 1, 1, 1},      {0, 0, 3, 2},      {0, 5, 1, 7}, {0, 5, 7, 1},
                                               {0, 1, 2101, 259}, {0, 900, 5, 130},  {3, 1, 9, 4}, {3, 30, 70, 90},
                                               {9, 4, 5, 6},      {0, 32, 1023, 257}};
  for (const auto& [batch, rows, columns, depth] : shapes) {
    for (int variant = 0; variant < 8; ++variant) {
      SCOPED_TRACE(concat(batch, " x ", rows, " x ", columns, " x ", depth, ", variant ", variant));
      const int gap = variant % 3;
      const bool has_bias = batch == 0 && variant >= 4;
      Floats a = matrices(batch, rows, depth, (variant & 1) != 0, gap, variant == 3);
      Floats b = matrices(batch, depth, columns, (variant & 2) != 0, gap, variant >= 4);
      Floats bias({columns}, {1});
      Floats out = matrices(batch, rows, columns, false, gap, false);
      Floats expected = out;
      const std::int64_t a_step = a.strides.back();
      const std::int64_t b_step = b.strides.rbegin()[1];
      for (int matrix = 0; matrix < std::max(batch, 1); ++matrix) {
        for (int index = 0; index < rows * columns; ++index) {
          const int row = index / columns;
          const int column = index % columns;
          float sum = has_bias ? bias.values[column] : 0;
          const float* left = &element(a, matrix, row, 0);
          const float* right = &element(b, matrix, 0, column);
          for (int at = 0; at < depth; ++at) sum += left[at * a_step] * right[at * b_step];
          element(expected, matrix, row, column) = sum;
          element(out, matrix, row, column) = NAN;
        }
      }
      const TensorInfo bias_info = bias.info();
      library_->multiply(host, out.info(), a.info(), b.info(), has_bias ? &bias_info : nullptr, false);
      ASSERT_EQ(out.values, expected.values);
    }
  }
  EXPECT_EQ(host.live_values, 0);
}

Floats channels_last(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  strides[0] = sizes[1];
  for (std::size_t dim = sizes.size() - 1; dim >= 2; --dim) {
    strides[dim] = strides[0];
    strides[0] *= sizes[dim];
  }
  return {sizes, strides};
}

struct ConvolutionCase {
  Convolution settings;
  Floats input;
  Floats filters;
  Floats bias;

  ConvolutionCase(const Convolution& convolution, const Sizes& input_sizes, const Sizes& filter_sizes)
      : settings(convolution),
        input(channels_last(input_sizes)),
        filters(channels_last(filter_sizes)),
        bias({convolution.transposed ? filter_sizes[1] * convolution.groups : filter_sizes[0]}, {1}) {}

  [[nodiscard]] Floats make_out() const {
    Sizes sizes{input.sizes[0], bias.sizes[0]};
    for (std::size_t dim = 0; dim < settings.stride.size(); ++dim) {
      const std::int64_t loss = (filters.sizes[dim + 2] - 1) * settings.dilation[dim] - 2 * settings.padding[dim];
      const std::int64_t last = input.sizes[dim + 2] - 1;
      sizes.push_back(settings.transposed ? last * settings.stride[dim] + loss + settings.output_padding[dim] + 1
                                          : (last - loss) / settings.stride[dim] + 1);
    }
    return channels_last(sizes);
  }

  // Each filter tap joins an element on the strided side, which is the result unless transposed, to one on the other.
  [[nodiscard]] std::vector<float> expected(bool has_bias) const {
    Floats out = make_out();
    for (std::size_t at = 0; at < out.values.size(); ++at)
      out.values[at] = has_bias ? bias.values[at % out.sizes[1]] : 0;
    const Floats& strided = settings.transposed ? input : out;
    const Floats& other = settings.transposed ? out : input;
    for (std::int64_t at = 0; at < std::ssize(strided.values); ++at) {
      const std::int64_t channel = at % strided.sizes[1];
      const std::int64_t group = channel / (strided.sizes[1] / settings.groups);
      for (std::int64_t tap = 0; tap < filters.strides[0]; ++tap) {
        std::int64_t there =
            at / strided.strides[0] * other.strides[0] + group * filters.sizes[1] + tap % filters.sizes[1];
        bool is_inside = true;
        for (std::size_t dim = 2; dim < out.sizes.size(); ++dim) {
          const std::int64_t place = at / strided.strides[dim] % strided.sizes[dim] * settings.stride[dim - 2] +
                                     tap / filters.strides[dim] % filters.sizes[dim] * settings.dilation[dim - 2] -
                                     settings.padding[dim - 2];
          is_inside = is_inside && place >= 0 && place < other.sizes[dim];
          there += place * other.strides[dim];
        }
        if (!is_inside) continue;
        out.values[settings.transposed ? there : at] +=
            input.values[settings.transposed ? at : there] * filters.values[channel * filters.strides[0] + tap];
      }
    }
    return out.values;
  }

  // `constant` stands in for the filters' memory.
  std::vector<float> run(CpuLibrary& library, bool has_bias, void* constant = nullptr) {
    TestHost host;
    Floats out = make_out();
    std::ranges::fill(out.values, NAN);
    TensorInfo filter_info = filters.info();
    if (constant != nullptr) filter_info.data = static_cast<std::byte*>(constant);
    const TensorInfo bias_info = bias.info();
    library.convolve(host, settings, out.info(), input.info(), filter_info, has_bias ? &bias_info : nullptr,
                     constant != nullptr);
    EXPECT_EQ(host.live_values, 0);
    return out.values;
  }
};

TEST_F(CpuLibraryTest, Convolves) {
  std::vector<ConvolutionCase> cases{
      {{{2, 2}, {3, 3}, {1, 1}, {0, 0}}, {1, 3, 12, 11}, {16, 3, 7, 7}},
      {{{2, 2}, {0, 0}, {1, 1}, {0, 0}}, {2, 16, 6, 6}, {24, 16, 1, 1}},
      {{{1, 2}, {2, 0}, {2, 1}, {0, 0}, 2}, {2, 6, 7, 8}, {4, 3, 3, 2}},
      {{{1, 1}, {1, 1}, {1, 1}, {0, 0}, 10}, {1, 10, 5, 5}, {10, 1, 3, 3}},
      {{{1, 1}, {0, 4}, {1, 1}, {0, 0}}, {1, 1, 1, 9}, {1, 1, 1, 3}},
      {{{1, 2, 1}, {1, 0, 1}, {1, 1, 2}, {0, 0, 0}}, {2, 3, 4, 5, 6}, {5, 3, 2, 3, 2}},
      {{{2, 2}, {1, 0}, {1, 1}, {1, 1}, 1, true}, {2, 4, 5, 4}, {4, 6, 3, 3}},
      {{{1, 2}, {0, 0}, {3, 4}, {2, 3}, 2, true}, {2, 4, 3, 4}, {4, 3, 2, 2}},
      {{{2, 1, 3}, {0, 1, 1}, {1, 2, 1}, {0, 0, 2}, 3, true}, {1, 6, 3, 4, 2}, {6, 2, 2, 3, 3}},
  };
  for (std::size_t index = 0; index < cases.size(); ++index) {
    for (const bool has_bias : {false, true}) {
      EXPECT_EQ(cases[index].run(*library_, has_bias), cases[index].expected(has_bias)) << "case " << index;
    }
  }
}

TEST_F(CpuLibraryTest, ConstantFiltersServeEveryShapeAndThread) {
  const Convolution plain{{1, 1}, {1, 1}, {1, 1}, {0, 0}};
  std::vector<ConvolutionCase> cases{{plain, {1, 32, 4, 4}, {32, 32, 3, 3}},
                                     {plain, {2, 32, 1, 7}, {32, 32, 3, 3}},
                                     {plain, {1, 32, 4, 4}, {32, 32, 1, 9}}};
  cases[2].settings.padding = {0, 4};
  std::vector<float> on_heap = cases[0].filters.values;
  const std::size_t bytes = on_heap.size() * sizeof(float);
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "filters";
  std::ofstream(path).write(reinterpret_cast<const char*>(on_heap.data()), static_cast<std::streamsize>(bytes));
  const int file = open(path.c_str(), O_RDONLY);
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  ASSERT_NE(mapped, MAP_FAILED);

  const auto run_all = [&](int threads) {
    const ThreadLimit limit(threads);
    for (ConvolutionCase& each : cases) {
      const std::vector<float> expected = each.expected(true);
      EXPECT_EQ(each.run(*library_, true, mapped), expected);
      EXPECT_EQ(each.run(*library_, true, on_heap.data()), expected);
    }
  };
  const std::vector<float> first = cases[0].run(*library_, true, mapped);
  // Once packed, the file's pages are left alone.
  ASSERT_EQ(mprotect(mapped, bytes, PROT_NONE), 0);
  EXPECT_EQ(cases[0].run(*library_, true, mapped), first);
  EXPECT_EQ(cases[1].run(*library_, true, mapped), cases[1].expected(true));
  ASSERT_EQ(mprotect(mapped, bytes, PROT_READ), 0);
  {
    const std::jthread other(run_all, 1);
    run_all(2);
  }
  EXPECT_EQ(on_heap, cases[0].filters.values);
  munmap(mapped, bytes);
}

}  // namespace
}  // namespace flyback
