// Weighted sums of rows, with noise or with each row's distance to the sum. One pass over memory: rows are
// added, one after another, to a tile of float64 sums that stays in L1.
#include "columns/cpu/normal.h"
#include "columns/cpu/output.h"
#include "columns/cpu/tasks.h"

namespace dimkrum::columns {
namespace {

constexpr int64_t kTile = 512;
constexpr int kVectors = kTile / kLanes<double>;

// Up to kTile columns of one segment.
template <class Stored>
struct Tile {
  const Block& block;
  int64_t segment, offset, first, count;

  int64_t num_vectors() const { return ceil_div<int64_t>(count, kLanes<double>); }

  template <class Visit>
  DIMKRUM_INLINE void read(int64_t row, Visit visit) const {
    read_run<double>(block.values<Stored>(segment, row) + offset, count, kTile, visit);
  }
};

template <class Visit>
void for_each_tile(const Block& block, int64_t first, int64_t last, Visit visit) {
  dispatch_dtype(block.dtype, [&](auto stored) {
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t column, int64_t count) {
      for (int64_t done = 0, width; done < count; done += width) {
        width = min_of(kTile - (column + done) % kDrawGroup, count - done);  // so that few draws are wasted
        visit(Tile<decltype(stored)>{block, segment, offset + done, column + done, width});
      }
    });
  });
}

struct Buffers {
  Wide sums[kVectors];
  // Deviations are taken from the first row. It is one of the sample, so the variance barely cancels.
  Wide first_row[kVectors], deviations[kVectors], squares[kVectors];
  float draws[kTile + 3 * kDrawGroup];
};

Buffers* allocate(Arena& arena) { return arena.take<Buffers>(1); }

template <bool kWithSpread, class Tile>
void add_terms(const Tile& tile, const Terms& terms, int64_t sum, Buffers* __restrict to) {
  int64_t term = terms.bounds[sum];
  const int64_t end = terms.bounds[sum + 1];
  if (term == end) {
    std::fill_n(to->sums, kVectors, Wide{});
    return;
  }
  tile.read(terms.rows[term], [to, weight = terms.weights[term]](int64_t index, Wide values) {
    to->sums[index] = weight * values;
    if constexpr (kWithSpread) to->first_row[index] = values, to->deviations[index] = to->squares[index] = Wide{};
  });
  while (++term < end) {
    tile.read(terms.rows[term], [to, weight = terms.weights[term]](int64_t index, Wide values) {
      to->sums[index] += weight * values;
      if constexpr (kWithSpread) {
        const Wide deviation = values - to->first_row[index];
        to->deviations[index] += deviation;
        to->squares[index] += deviation * deviation;
      }
    });
  }
}

void add_noise(const Noise& noise, int64_t num_rows, int64_t first, int64_t num_vectors, Buffers* __restrict to) {
  const float* draws = draw_normal(noise.seed, first, num_vectors * kLanes<double>, to->draws);
  const double share = 1.0 / num_rows, unbiased = 1.0 / (num_rows - 1), scale = noise.scale;
  const bool adaptive = noise.adaptive;
  for (int64_t index = 0; index < num_vectors; ++index) {
    Wide scaled = scale * simd::load<double>(draws + index * kLanes<double>);
    if (adaptive) {
      const Wide total = to->deviations[index];
      scaled *= square_root(max_of((to->squares[index] - total * total * share) * unbiased, Wide{}));
    }
    to->sums[index] += scaled;
  }
}

}  // namespace

bool weighted_sums(Block block, Limits limits, Terms terms, Noise noise, Output out) {
  expect_writes(out, (terms.num_sums - 1) * out.stride + block.stop - block.start);
  const int64_t cost = terms.bounds[terms.num_sums] + terms.num_sums + (noise.scale != 0 ? 4 : 0);
  return map_spans(block, limits, cost, allocate, [&](Buffers* buffers, int64_t first, int64_t last) {
    FiniteCheck check;
    for_each_tile(block, first, last, [&](const auto& tile) {
      const bool noisy = noise.scale != 0 && (!noise.reaches || noise.reaches[tile.segment]);
      for (int64_t sum = 0; sum < terms.num_sums; ++sum) {
        if (noisy && noise.adaptive) add_terms<true>(tile, terms, sum, buffers);
        else add_terms<false>(tile, terms, sum, buffers);
        if (noisy) add_noise(noise, terms.bounds[sum + 1] - terms.bounds[sum], tile.first, tile.num_vectors(), buffers);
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
        Wide squares = {}, waiting = {};  // taking turns hides the latency of an addition
        tile.read(row, [&](int64_t index, Wide values) {
          const Wide difference = values - buffers->sums[index];
          squares += difference * difference;
          std::swap(squares, waiting);
        });
        lanes[row] += squares + waiting;
      }
    });
    for (int64_t row = 0; row < n; ++row) sums[row] = sum_lanes(lanes[row]);
  });
}

}  // namespace dimkrum::columns
