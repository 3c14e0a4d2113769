// How the scan by outliers numbers the clients and pairs of a tile.
#pragma once

#include "topk/job.h"

namespace dimkrum::topk {

// A tile's rows take the places from 0, and its partners those from kSide, unless they are the same clients.
constexpr unsigned kSide = 64, kPlaces = 2 * kSide;

// Numbers the pair of two places, which come in either order.
DIMKRUM_INLINE unsigned pair_number(unsigned a, unsigned b) { return min_of(a, b) * kSide + max_of(a, b) % kSide; }

struct PlacePair { uint8_t a, b; };

struct Places {
  unsigned num_sides, first_client[2], count[2];

  static Places of(Tile tile) {
    return {tile.diagonal() ? 1u : 2u, {unsigned(tile.first_row), unsigned(tile.first_partner)},
            {unsigned(tile.num_rows), unsigned(tile.num_partners)}};
  }

  int client(unsigned place) const { return first_client[place / kSide] + place % kSide; }
  int64_t pair_index(const Job& job, unsigned a, unsigned b) const {
    return job.pair_index(client(min_of(a, b)), client(max_of(a, b)));
  }
  unsigned other_side(unsigned side) const { return num_sides - 1 - side; }

  template <class Visit>
  DIMKRUM_INLINE void for_each(Visit visit) const {
    for (unsigned side = 0; side < num_sides; ++side)
      for (unsigned place = side * kSide; place < side * kSide + count[side]; ++place) visit(place);
  }

  template <class Visit>
  DIMKRUM_INLINE void for_each_pair(Visit visit) const {
    const unsigned first = other_side(0) * kSide, last = first + count[1];
    for (unsigned a = 0; a < count[0]; ++a)
      for (unsigned b = max_of(first, a + 1); b < last; ++b) visit(a, b);
  }
};

}  // namespace dimkrum::topk
