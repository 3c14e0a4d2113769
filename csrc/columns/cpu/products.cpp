// Each row's squared norm and its product with one row, in float64. One pass over memory: a tile of that row,
// and of the origin, stays in L1 while the others go by.
#include <numeric>

#include "columns/cpu/tile.h"

namespace dimkrum::columns {
namespace {

struct Shared {
  Wide direction[kVectors], origin[kVectors], zeros[kVectors];
};

template <class Stored>
DIMKRUM_INLINE void add_row(const Tile<Stored> tile, const Stored* row, const Wide* direction, const Wide* origin,
                            Wide& square, Wide& product) {
  Wide values[kStepVectors], squares[kStepVectors] = {}, products[kStepVectors] = {};
  tile.for_each_step([&](int64_t index, auto read) DIMKRUM_INLINE_LAMBDA {
    read(row, values);
    for (int i = 0; i < kStepVectors; ++i) {
      const Wide offset = values[i] - origin[index + i];
      squares[i] += offset * offset;
      products[i] += offset * direction[index + i];
    }
  });
  square += std::accumulate(squares + 1, squares + kStepVectors, squares[0]);
  product += std::accumulate(products + 1, products + kStepVectors, products[0]);
}

}  // namespace

void products_with(Block block, Limits limits, int64_t direction, int64_t origin, Doubles totals) {
  const int64_t n = block.num_clients;
  const auto allocate = [n](Arena& arena) { return std::pair{arena.take<Shared>(1), arena.take<Wide>(2 * n)}; };
  reduce_spans<2>(block, limits, n, totals.values, allocate, [&](auto& own, int64_t first, int64_t last, double* sums) {
    Shared* shared = own.first;
    Wide* lanes = own.second;
    std::fill_n(shared->zeros, kVectors, Wide{});
    std::fill_n(lanes, 2 * n, Wide{});
    for_each_tile(block, first, last, [&](const auto& tile) {
      tile.copy_row(direction, shared->direction);
      if (origin >= 0) tile.copy_row(origin, shared->origin);
      for (int64_t row = 0; row < n; ++row) {
        const bool moves = origin >= 0 && row != origin && row != direction;
        add_row(tile, tile.row(row), shared->direction, moves ? shared->origin : shared->zeros, lanes[row],
                lanes[n + row]);
      }
    });
    for (int64_t place = 0; place < 2 * n; ++place) sums[place] = sum_lanes(lanes[place]);
  });
}

}  // namespace dimkrum::columns
