// A triangular product whose results are squared and summed while they are still in registers, so it takes
// half the multiplications of a full one and writes no matrix. Each lane holds one word. A panel of words is
// transposed once, and stays in the first cache while every filter passes over it.
// AVX2 multiplies pairs of 16-bit integers (common/pairs.h), so there a row of w values packs into w / 2 terms.
#include <algorithm>
#include <cmath>
#include <vector>

#include "common/pairs.h"
#include "words/words.h"

namespace dimkrum::words {
namespace {

using Floats = simd::Vec<float>;
constexpr int kLanes = simd::kLanes<float>;
constexpr bool kInPairs = simd::kPairsAreIntegers;
// Twelve sums, the words, one weight and a pair's product fill AVX2's sixteen registers.
constexpr int kVectors = kInPairs ? 2 : 3, kRows = 12 / kVectors, kWords = kVectors * kLanes;

struct alignas(simd::kBytes) Column {
  Floats of[kVectors];
};

constexpr int64_t terms(int64_t values) { return kInPairs ? ceil_div<int64_t>(values, 2) : values; }

// One row at a time, in the form that is multiplied.
class PackedRow {
 public:
  explicit PackedRow(int64_t width) : width_(width), terms_(ceil_div<int64_t>(width, 2 * kLanes) * 2 * kLanes) {}

  const float* data() const { return terms_.data(); }

  // Returns what 1 stands for. A row that is not finite has no finite unit, and so neither have its products.
  float pack(const float* values) {
    std::fill(std::copy_n(values, width_, terms_.begin()), terms_.end(), 0);
    if constexpr (kInPairs) {
      const auto at = [&](size_t first) { return simd::load<float>(data() + first); };
      Floats squares[2] = {};
      for (size_t first = 0; first < terms_.size(); first += 2 * kLanes)
        for (int half : {0, 1}) squares[half] += at(first + half * kLanes) * at(first + half * kLanes);
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += squares[0][lane] + squares[1][lane];
      const float unit = std::sqrt(total) / simd::kIntegerNorm, scale = unit > 0 ? 1 / unit : 1;
      for (size_t first = 0; first < terms_.size(); first += 2 * kLanes)
        simd::store_bytes(&terms_[first / 2], simd::pair_neighbours(at(first) * scale, at(first + kLanes) * scale));
      return unit;
    }
    return 1;
  }

 private:
  int64_t width_;
  std::vector<float> terms_;
};

// Adds the squared responses of a filter's rows from `first` on, which are zero past the diagonal.
template <int Rows>
DIMKRUM_INLINE void add_squares(const Filters& filters, int64_t filter, int64_t first, const Column* panel, Column& total) {
  Floats sums[Rows][kVectors] = {};
  const int64_t width = filters.width, top = filter * width + first;
  const float* weights = filters.values + top * width;
  for (int64_t k = 0; k < terms(first + Rows); ++k)
    unrolled<Rows>([&](int row) DIMKRUM_INLINE_LAMBDA {
      const Floats weight = simd::broadcast(weights[row * width + k]);
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        if constexpr (kInPairs) sums[row][v] = simd::add_pair_products(sums[row][v], weight, panel[k].of[v]);
        else sums[row][v] += weight * panel[k].of[v];
      });
    });
  unrolled<Rows>([&](int row) DIMKRUM_INLINE_LAMBDA {
    unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
      Floats response = sums[row][v];
      if constexpr (kInPairs)
        response = __builtin_convertvector(simd::Vec<int32_t>(response), Floats) * filters.units[top + row];
      total.of[v] += response * response;
    });
  });
}

void filter_panel(const Filters& filters, const Table& table, int64_t start, PackedRow& row, Column* panel) {
  const int64_t width = filters.width, count = std::min<int64_t>(kWords, table.count - start);
  float units[kWords];
  for (int word = 0; word < kWords; ++word) {
    units[word] = row.pack(table.rows + (start + std::min<int64_t>(word, count - 1)) * width);
    for (int64_t k = 0; k < terms(width); ++k) panel[k].of[word / kLanes][word % kLanes] = row.data()[k];
  }
  for (int64_t i = 0; i < filters.count; ++i) {
    Column total = {};
    int64_t first = 0;
    for (; first + kRows <= width; first += kRows) add_squares<kRows>(filters, i, first, panel, total);
    for (; first < width; ++first) add_squares<1>(filters, i, first, panel, total);
    for (int word = 0; word < count; ++word)
      table.squares[(start + word) * filters.count + i] = total.of[word / kLanes][word % kLanes] * units[word] * units[word];
  }
}

}  // namespace

void pack(Filters filters) {
  PackedRow row(filters.width);
  for (int64_t i = 0; i < filters.count * filters.width; ++i) {
    float* values = filters.values + i * filters.width;
    filters.units[i] = row.pack(values);
    std::copy_n(row.data(), terms(filters.width), values);
  }
}

void filtered_squares(Filters filters, Table table, int num_threads) {
  const int64_t depth = terms(filters.width), num_panels = ceil_div<int64_t>(table.count, kWords);
  std::vector<Column> panels(num_threads * depth);
  std::vector<PackedRow> rows(num_threads, PackedRow(filters.width));
#pragma omp parallel for num_threads(num_threads)
  for (int thread = 0; thread < num_threads; ++thread)
    for (int64_t panel = thread; panel < num_panels; panel += num_threads)
      filter_panel(filters, table, panel * kWords, rows[thread], &panels[thread * depth]);
}

}  // namespace dimkrum::words
