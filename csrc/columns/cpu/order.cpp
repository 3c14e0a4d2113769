// The mean of a window of each sorted column, in one pass over memory.
#include <tuple>

#include "columns/cpu/middle.h"
#include "columns/cpu/output.h"
#include "columns/cpu/panel.h"
#include "columns/cpu/sorter.h"

namespace dimkrum::columns {
namespace {

// Up to these many rows, a median is quickest by a whole sort and by sorting halves, as measured with AVX2.
constexpr int64_t kMostSorted = 16, kMostHalved = 64;

// `sorted` points at some lanes of the first of n sorted vectors.
template <class Work>
DIMKRUM_INLINE Wide mean_of(const Work* sorted, int64_t n, Window window, double share) {
  const auto at = [sorted](int64_t rank) { return simd::load<double>(sorted + rank * kLanes<Work>); };
  Wide mean = {};
  if (window.first >= 0) {
    for (int64_t rank = window.first; rank < window.first + window.length; ++rank) mean += share * at(rank);
    return mean;
  }
  // A window holds one rank of each remainder modulo its length: the one whose value is nearest the median.
  const Wide median = median_of(sorted, n);
  for (int64_t remainder = 0; remainder < window.length; ++remainder) {
    Wide nearest = at(remainder);
    for (int64_t rank = remainder + window.length; rank < n; rank += window.length)
      nearest = at(rank) - median < median - nearest ? at(rank) : nearest;
    mean += share * nearest;
  }
  return mean;
}

template <class Work>
struct Buffers {
  Panel<Work> panel;
  Vec<Work>* sorted;
  Wide* means;
};

template <class Work>
bool mean_by_sorting(const Block& block, Limits limits, Window window, Output out) {
  constexpr int kParts = kLanes<Work> / kLanes<double>;
  const int64_t n = block.num_clients, num_vectors = panel_vectors(n, limits);
  const Sorter<Work> sorter(n);
  const auto allocate = [&](Arena& arena) {
    return Buffers<Work>{{arena, n, num_vectors}, arena.take<Vec<Work>>(n), arena.take<Wide>(num_vectors * kParts)};
  };
  return map_spans(block, limits, 2 * n, allocate, [&, window](Buffers<Work>& buffers, int64_t first, int64_t last) {
    auto [panel, sorted, means] = buffers;
    const double share = 1.0 / window.length;
    const int64_t rows_per_sort = ceil_div(n, num_vectors);
    bool finite = true;
    for (; first < last; first += panel.width()) {
      const int64_t count = min_of(panel.width(), last - first);
      finite &= panel.template fill<true>(block, first, first + count, 0, n);
      for (int64_t index = 0; index * kLanes<Work> < count; ++index) {
        panel.prefetch_rows(index * rows_per_sort, min_of((index + 1) * rows_per_sort, n));
        sorter.sort(panel.row(0) + index, panel.stride(), sorted);
        for (int part = 0; part < kParts; ++part)
          means[index * kParts + part] =
              mean_of(reinterpret_cast<const Work*>(sorted) + part * kLanes<double>, n, window, share);
      }
      write_results(out, first - block.start, means, count);
    }
    return finite;
  });
}

template <class Work, class Finder>
bool mean_of_middle(const Block& block, Limits limits, int64_t length, Output out) {
  constexpr int kParts = kLanes<Work> / kLanes<double>, kVectors = Finder::kVectors;
  const int64_t n = block.num_clients, num_vectors = ceil_div<int64_t>(panel_vectors(n, limits), kVectors) * kVectors;
  const Finder finder(n);
  const auto allocate = [&](Arena& arena) {
    return std::tuple{Panel<Work>(arena, n, num_vectors), finder.allocate(arena), arena.take<Wide>(num_vectors * kParts)};
  };
  return map_spans(block, limits, 2 * n, allocate, [&, length](auto& buffers, int64_t first, int64_t last) {
    Panel<Work> panel = std::get<0>(buffers);
    Wide* means = std::get<2>(buffers);
    const double share = 1.0 / length;
    const int64_t rows_per_turn = ceil_div(n, num_vectors / kVectors * Finder::kTurns);
    bool finite = true;
    for (; first < last; first += panel.width()) {
      const int64_t count = min_of(panel.width(), last - first);
      finite &= panel.template fill<true>(block, first, first + count, 0, n);
      int64_t fetched = 0;
      const auto prefetch = [&]() DIMKRUM_INLINE_LAMBDA {
        panel.prefetch_rows(fetched, min_of(fetched + rows_per_turn, n)), fetched += rows_per_turn;
      };
      for (int64_t index = 0; index * kLanes<Work> < count; index += kVectors) {
        Middle<Work> found[kVectors];
        finder.find(panel.row(0) + index, panel.stride(), std::get<1>(buffers), length == 2, found, prefetch);
        for (int v = 0; v < kVectors; ++v)
          for (int part = 0; part < kParts; ++part)
            means[(index + v) * kParts + part] =
                mean_of(reinterpret_cast<const Work*>(&found[v]) + part * kLanes<double>, 2, {0, length}, share);
      }
      write_results(out, first - block.start, means, count);
    }
    return finite;
  });
}

template <class Work>
bool run_in(const Block& block, Limits limits, Window window, Output out) {
  const int64_t n = block.num_clients;
  if (n <= kMostSorted || window.first != (n - 1) / 2 || window.length > 2 - n % 2)
    return mean_by_sorting<Work>(block, limits, window, out);
  if (n <= kMostHalved) return mean_of_middle<Work, MiddleOfHalves<Work>>(block, limits, window.length, out);
  return mean_of_middle<Work, MiddleByCounting<Work>>(block, limits, window.length, out);
}

}  // namespace

bool window_mean(Block block, Limits limits, Window window, Output out) {
  return (block.dtype == Dtype::kFloat64 ? run_in<double> : run_in<float>)(block, limits, window, out);
}

}  // namespace dimkrum::columns
