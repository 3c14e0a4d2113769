// A triangular product whose results are squared and summed while they are still in registers, so it takes
// half the multiplications of a full one and writes no matrix. Each lane holds one word. A panel of words is
// transposed once, and stays in the first cache while every filter passes over it.
#include <algorithm>
#include <vector>

#include "common/simd.h"
#include "words/words.h"

namespace dimkrum::words {
namespace {

using Floats = simd::Vec<float>;
constexpr int kLanes = simd::kLanes<float>;
// Twelve sums, three vectors of words and one weight fill AVX2's sixteen registers.
constexpr int kVectors = 3, kRows = 4, kWords = kVectors * kLanes;

struct alignas(simd::kBytes) Column {
  Floats of[kVectors];
};

// Adds the squared responses of the filter's rows from `first` on, which are zero past the diagonal.
template <int Rows>
DIMKRUM_INLINE void add_squares(const float* filter, int64_t width, int64_t first, const Column* panel, Column& total) {
  Floats sums[Rows][kVectors] = {};
  const float* weights = filter + first * width;
  for (int64_t k = 0; k < first + Rows; ++k)
    unrolled<Rows>([&](int row) DIMKRUM_INLINE_LAMBDA {
      const float weight = weights[row * width + k];
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA { sums[row][v] += weight * panel[k].of[v]; });
    });
  unrolled<Rows>([&](int row) DIMKRUM_INLINE_LAMBDA {
    unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA { total.of[v] += sums[row][v] * sums[row][v]; });
  });
}

void filter_panel(const Filters& filters, const Table& table, int64_t start, Column* panel) {
  const int64_t width = filters.width, count = std::min<int64_t>(kWords, table.count - start);
  for (int word = 0; word < kWords; ++word) {
    const float* row = table.rows + (start + std::min<int64_t>(word, count - 1)) * width;
    for (int64_t k = 0; k < width; ++k) panel[k].of[word / kLanes][word % kLanes] = row[k];
  }
  for (int64_t i = 0; i < filters.count; ++i) {
    const float* filter = filters.values + i * width * width;
    Column total = {};
    int64_t first = 0;
    for (; first + kRows <= width; first += kRows) add_squares<kRows>(filter, width, first, panel, total);
    for (; first < width; ++first) add_squares<1>(filter, width, first, panel, total);
    for (int word = 0; word < count; ++word)
      table.squares[(start + word) * filters.count + i] = total.of[word / kLanes][word % kLanes];
  }
}

}  // namespace

void filtered_squares(Filters filters, Table table, int num_threads) {
  std::vector<Column> panels(num_threads * filters.width);
  const int64_t num_panels = (table.count + kWords - 1) / kWords;
#pragma omp parallel for num_threads(num_threads)
  for (int thread = 0; thread < num_threads; ++thread)
    for (int64_t panel = thread; panel < num_panels; panel += num_threads)
      filter_panel(filters, table, panel * kWords, &panels[thread * filters.width]);
}

}  // namespace dimkrum::words
