// A dense matrix of weights times the rows, in float64, by tiles of sums that stay in registers.
#include "columns/cpu/output.h"
#include "columns/cpu/panel.h"

namespace dimkrum::columns {
namespace {

constexpr int kSums = 4, kVectors = simd::kBytes == 64 ? 4 : 2;

// Writes kSums rows of `results`, `stride` apart, for kVectors vectors of a panel.
void sum_tile(const Wide* values, int64_t stride, int64_t n, const double* const* weights, Wide* results) {
  Wide sums[kSums * kVectors] = {};
  for (int64_t row = 0; row < n; ++row) {
#pragma GCC unroll 16
    for (int i = 0; i < kSums * kVectors; ++i)
      sums[i] += weights[i / kVectors][row] * values[row * stride + i % kVectors];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSums * kVectors; ++i) results[i / kVectors * stride + i % kVectors] = sums[i];
}

}  // namespace

bool dense_sums(Block block, Limits limits, Doubles weights, int64_t num_sums, Output out) {
  const int64_t n = block.num_clients, num_vectors = ceil_div<int64_t>(panel_vectors(n, limits), kVectors) * kVectors;
  const auto allocate = [&](Arena& arena) {
    return std::pair{Panel<double>(arena, n, num_vectors), arena.take<Wide>(kSums * (num_vectors + 1))};
  };
  return map_spans(block, limits, n + num_sums + n * num_sums / 8, allocate,
                   [&](auto& buffers, int64_t first, int64_t last) {
    auto [panel, results] = buffers;
    bool finite = true;
    for (; first < last; first += panel.width()) {
      const int64_t count = min_of(panel.width(), last - first);
      if (count < panel.width()) std::fill(panel.row(0), panel.row(n), Wide{});  // tiles read past `count`
      finite &= panel.template fill<true>(block, first, first + count, 0, n);
      for (int64_t sum = 0; sum < num_sums; sum += kSums) {
        panel.prefetch_rows(sum * n / num_sums, min_of(sum + kSums, num_sums) * n / num_sums);
        const double* factors[kSums];
        for (int i = 0; i < kSums; ++i) factors[i] = weights.values + min_of(sum + i, num_sums - 1) * n;
        for (int64_t index = 0; index * kLanes<double> < count; index += kVectors)
          sum_tile(panel.row(0) + index, panel.stride(), n, factors, results + index);
        for (int i = 0; i < kSums && sum + i < num_sums; ++i)
          write_results(out, (sum + i) * out.stride + first - block.start, results + i * panel.stride(), count);
      }
    }
    return finite;
  });
}

}  // namespace dimkrum::columns
