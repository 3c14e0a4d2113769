// Weighted sums of rows, with noise or with each row's distance to the sum. One pass over memory: a few rows
// at a time are added to a tile of float64 sums that stays in L1.
#include <numeric>

#include "columns/cpu/normal.h"
#include "columns/cpu/output.h"
#include "columns/cpu/tile.h"

namespace dimkrum::columns {
namespace {

struct Buffers {
  // Deviations are taken from the first row. It is one of the sample, so the variance barely cancels.
  Wide sums[kVectors], deviations[kVectors], squares[kVectors];
  float draws[kTile + 3 * kDrawGroup];
};

Buffers* allocate(Arena& arena) { return arena.take<Buffers>(1); }

template <bool kWithSpread, class Stored>
void add_terms(const Tile<Stored> tile, const Terms& terms, int64_t sum, Buffers* __restrict to) {
  const int64_t begin = terms.bounds[sum], end = terms.bounds[sum + 1];
  if (begin == end) std::fill_n(to->sums, kVectors, Wide{});
  for (int64_t term = begin; term < end; term += kRowsAtOnce) {
    const int64_t num_rows = min_of(kRowsAtOnce, end - term);
    const double* weights = terms.weights + term;
    const Stored *rows[kRowsAtOnce], *first_row = tile.row(terms.rows[begin]);
    for (int64_t row = 0; row < num_rows; ++row) rows[row] = tile.row(terms.rows[term + row]);

    tile.for_each_step([&](int64_t index, auto read) DIMKRUM_INLINE_LAMBDA {
      Wide values[kStepVectors], origin[kStepVectors], sums[kStepVectors], deviations[kStepVectors],
          squares[kStepVectors];
      if constexpr (kWithSpread) read(first_row, origin);
      for (int i = 0; i < kStepVectors; ++i) {
        sums[i] = deviations[i] = squares[i] = Wide{};
        if (term == begin) continue;
        sums[i] = to->sums[index + i];
        if constexpr (kWithSpread) deviations[i] = to->deviations[index + i], squares[i] = to->squares[index + i];
      }
      for (int64_t row = 0; row < num_rows; ++row) {
        read(rows[row], values);
        for (int i = 0; i < kStepVectors; ++i) {
          sums[i] += weights[row] * values[i];
          if constexpr (kWithSpread) {
            const Wide deviation = values[i] - origin[i];
            deviations[i] += deviation;
            squares[i] += deviation * deviation;
          }
        }
      }
      for (int i = 0; i < kStepVectors; ++i) {
        to->sums[index + i] = sums[i];
        if constexpr (kWithSpread) to->deviations[index + i] = deviations[i], to->squares[index + i] = squares[i];
      }
    });
  }
}

template <class Stored>
void add_noise(const Tile<Stored> tile, const Noise& noise, const Terms& terms, int64_t sum, Buffers* __restrict to) {
  const int64_t *rows = terms.rows + terms.bounds[sum], num_rows = terms.bounds[sum + 1] - terms.bounds[sum];
  const int64_t num_vectors = tile.num_vectors();
  // Noise reads no updates, so memory would sit idle. It fetches, a line at a time, the tile after next.
  constexpr uint64_t kLines = kTile * sizeof(Stored) / kLineBytes;
  uintptr_t later[kRowsAtOnce];
  const uint64_t num_lines = min_of(num_rows, kRowsAtOnce) * kLines;
  for (uint64_t row = 0; row < num_lines / kLines; ++row)
    later[row] = uintptr_t(tile.row(rows[row])) + 2 * kAhead * sizeof(Stored);
  uint64_t line = 0;
  const auto fetch_line = [&]() DIMKRUM_INLINE_LAMBDA {
    if (line < num_lines) prefetch(later[line / kLines] + line % kLines * kLineBytes), ++line;
  };

  const float* draws = draw_normal(noise.seed, tile.first, num_vectors * kLanes<double>, to->draws, fetch_line);
  const double share = 1.0 / num_rows, unbiased = 1.0 / (num_rows - 1), scale = noise.scale;
  const bool adaptive = noise.adaptive;
  for (int64_t index = 0; index < num_vectors; ++index) {
    Wide scaled = scale * simd::load<double>(draws + index * kLanes<double>);
    if (adaptive) {
      const Wide total = to->deviations[index];
      scaled *= square_root(max_of((to->squares[index] - total * total * share) * unbiased, Wide{}));
    }
    to->sums[index] += scaled;
    fetch_line();
  }
}

}  // namespace

bool weighted_sums(Block block, Limits limits, Terms terms, Noise noise, Output out) {
  const int64_t cost = terms.bounds[terms.num_sums] + terms.num_sums + (noise.scale != 0 ? 4 : 0);
  return map_spans(block, limits, cost, allocate, [&](Buffers* buffers, int64_t first, int64_t last) {
    FiniteCheck check;
    for_each_tile(block, first, last, [&](const auto& tile) {
      const bool noisy = noise.scale != 0 && (!noise.reaches || noise.reaches[tile.segment]);
      for (int64_t sum = 0; sum < terms.num_sums; ++sum) {
        if (noisy && noise.adaptive) add_terms<true>(tile, terms, sum, buffers);
        else add_terms<false>(tile, terms, sum, buffers);
        if (noisy) add_noise(tile, noise, terms, sum, buffers);
        FiniteCheck own = check;  // a copy can stay in a register
        for (int64_t index = 0; index < tile.num_vectors(); ++index) own.see(buffers->sums[index]);
        check = own;
        write_results(out, sum * out.stride + tile.first - block.start, buffers->sums, tile.count);
      }
    });
    return check.passed();
  });
}

void distances_to_sum(Block block, Limits limits, Terms terms, Doubles totals) {
  const int64_t n = block.num_clients;
  const auto allocate_with_lanes = [n](Arena& arena) { return std::pair{allocate(arena), arena.take<Wide>(n)}; };
  reduce_spans(block, limits, n + terms.bounds[1], totals.values, allocate_with_lanes,
               [&](auto& own, int64_t first, int64_t last, double* sums) {
    Buffers* buffers = own.first;
    Wide* lanes = own.second;
    std::fill_n(lanes, n, Wide{});
    for_each_tile(block, first, last, [&](const auto& tile) {
      add_terms<false>(tile, terms, 0, buffers);
      for (int64_t row = 0; row < n; ++row) {
        Wide values[kStepVectors], squares[kStepVectors] = {};
        tile.for_each_step([&, own = tile.row(row)](int64_t index, auto read) DIMKRUM_INLINE_LAMBDA {
          read(own, values);
          for (int i = 0; i < kStepVectors; ++i) {
            const Wide difference = values[i] - buffers->sums[index + i];
            squares[i] += difference * difference;
          }
        });
        lanes[row] += std::accumulate(squares + 1, squares + kStepVectors, squares[0]);
      }
    });
    for (int64_t row = 0; row < n; ++row) sums[row] = sum_lanes(lanes[row]);
  });
}

}  // namespace dimkrum::columns
