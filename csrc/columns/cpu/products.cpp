// Each row's squared norm and its product with one row, in float64. One pass over memory: a tile of that row,
// and of the origin, stays in L1 while the others go by.
#include "columns/cpu/tile.h"

namespace dimkrum::columns {
namespace {

constexpr int kSideBySide = 4;  // rows, whose sums fill half of AVX2's registers

struct Shared {
  Wide direction[kVectors], origin[kVectors], zeros[kVectors];
};

struct Sums {
  Wide square, product;
};

template <class Stored>
void add_rows(const Tile<Stored> tile, int64_t first_row, int64_t direction, int64_t origin, const Shared* shared,
              Sums* __restrict lanes) {
  const Stored* rows[kSideBySide];
  const Wide* origins[kSideBySide];
  Sums sums[kSideBySide];
  for (int place = 0; place < kSideBySide; ++place) {
    const int64_t row = min_of(first_row + place, tile.block.num_clients - 1);
    rows[place] = tile.row(row), sums[place] = lanes[place];
    origins[place] = origin >= 0 && row != origin && row != direction ? shared->origin : shared->zeros;
  }
  tile.for_each_step([&](int64_t index, auto read) DIMKRUM_INLINE_LAMBDA {
    unrolled<kSideBySide>([&](int place) DIMKRUM_INLINE_LAMBDA {
      Wide values[kStepVectors];
      read(rows[place], values);
      for (int i = 0; i < kStepVectors; ++i) {
        const Wide offset = values[i] - origins[place][index + i];
        sums[place].square += offset * offset;
        sums[place].product += offset * shared->direction[index + i];
      }
    });
  });
  for (int place = 0; place < kSideBySide; ++place) lanes[place] = sums[place];
}

}  // namespace

void products_with(Block block, Limits limits, int64_t direction, int64_t origin, Doubles totals) {
  const int64_t n = block.num_clients, padded = n + kSideBySide;
  const auto allocate = [=](Arena& arena) { return std::pair{arena.take<Shared>(1), arena.take<Sums>(padded)}; };
  reduce_spans<2>(block, limits, n, totals.values, allocate, [&](auto& own, int64_t first, int64_t last, double* sums) {
    Shared* shared = own.first;
    Sums* lanes = own.second;
    std::fill_n(shared->zeros, kVectors, Wide{});
    std::fill_n(lanes, padded, Sums{});
    for_each_tile(block, first, last, [&](const auto& tile) {
      tile.copy_row(direction, shared->direction);
      if (origin >= 0) tile.copy_row(origin, shared->origin);
      for (int64_t row = 0; row < n; row += kSideBySide) add_rows(tile, row, direction, origin, shared, lanes + row);
    });
    for (int64_t row = 0; row < n; ++row)
      sums[row] = sum_lanes(lanes[row].square), sums[n + row] = sum_lanes(lanes[row].product);
  });
}

}  // namespace dimkrum::columns
