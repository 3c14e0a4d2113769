// How far each client of a tile may lie from a column's centre before its gaps must be looked at.
//
// No two reaches add up to more than their pair's limit, so a gap past the limit has an outlier at one end at
// least, whatever the centre. The spreads, and the centre's weights, decide only how many outliers there are.
#pragma once

#include <algorithm>

#include "topk/cpu/screen.h"

namespace dimkrum::topk {

// A tile's rows take the places from 0, and its partners those from kSide, unless they are the same clients.
constexpr unsigned kSide = 64, kPlaces = 2 * kSide;

// Numbers the pair of two places, which come in either order.
DIMKRUM_INLINE unsigned pair_number(unsigned a, unsigned b) { return min_of(a, b) * kSide + max_of(a, b) % kSide; }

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

template <class Work>
class CentreReaches : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;
  using Values = simd::Vec<Work>;
  static constexpr Work kLargest = std::numeric_limits<Work>::max();
  static constexpr int kRounds = 4;

 public:
  // For each place and each client of the other side. A pair that is left out has kMagnitude.
  alignas(simd::kLineBytes) Key limits[kPlaces][kSide];
  alignas(simd::kLineBytes) Work reaches[kPlaces];

  void share_out(const Places& places, const Work* spreads) {
    std::fill_n(reaches, kPlaces, 0);
    places.for_each([&](unsigned place) { reaches[place] = spreads[place] / 2; });
    // Reaches grow together, each until it meets its tightest pair, so that clients of any scales get even shares.
    for (int round = 0; round < kRounds; ++round) {
      Work grown[kPlaces] = {};
      places.for_each([&](unsigned place) {
        const Work own = reaches[place];
        const auto share = [own](Values room, Values others) { return room * (own / (own + others)); };
        grown[place] = own > 0 ? least_over_partners(places, place, share) : 0;
      });
      std::copy_n(grown, kPlaces, reaches);
    }
    // This alone proves the bound, whatever came before.
    places.for_each([&](unsigned place) {
      reaches[place] = least_over_partners(places, place, [](Values room, Values others) { return room - others; });
    });
  }

 private:
  template <class Allowed>
  DIMKRUM_INLINE Work least_over_partners(const Places& places, unsigned place, Allowed allowed) const {
    const unsigned side = places.other_side(place / kSide);
    Values least = Values{} + kLargest;
    for (unsigned at = 0; at < places.count[side]; at += kLanes) {
      const Keys limit = simd::load_bytes<Keys>(limits[place] + at);
      const Values most = allowed(room_under<Work>(Values(limit)), simd::load<Work>(reaches + side * kSide + at));
      least = min_of(limit < F::kInfinity ? most : least, least);
    }
    Work lanes[kLanes];
    simd::store_bytes(lanes, least);
    return *std::min_element(lanes, lanes + kLanes);
  }
};

}  // namespace dimkrum::topk
