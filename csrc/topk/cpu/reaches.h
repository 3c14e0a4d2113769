// How far each client of a tile may lie from a column's centre before its gaps must be looked at.
//
// No two reaches add up to more than their pair's limit, so a gap past the limit has an outlier at one end at
// least, whatever the centre. The spreads, and the centre's weights, decide only how many outliers there are.
#pragma once

#include <algorithm>

#include "topk/cpu/places.h"
#include "topk/cpu/screen.h"

namespace dimkrum::topk {

template <class Work>
class CentreReaches : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;
  using Values = simd::Vec<Work>;
  static constexpr Work kLargest = std::numeric_limits<Work>::max();
  static constexpr Work kCloseShare = 0.4;  // of two spreads. Independent clients' limits are above half.
  static constexpr int kRounds = 4;

 public:
  // For each place and each client of the other side. A pair that is close, or not finite, has kMagnitude.
  alignas(simd::kLineBytes) Key limits[kPlaces][kSide];
  alignas(simd::kLineBytes) Work reaches[kPlaces];
  // Near twins, whose limit would leave both no reach.
  PlacePair close_pairs[kSide * kSide];
  // The places that have a finite pair left, and their weights. Another would spoil the centre.
  unsigned live[kPlaces];
  Work weights[kPlaces];
  bool is_live[kPlaces];
  unsigned num_close, num_live;

  // `pair_limits` go by pair_number. They only rise, so what is decided here stays safe.
  void decide(const Job& job, const Places& places, const Key* pair_limits) {
    places.for_each([&](unsigned place) { spreads_[place] = job.spread<Work>(places.client(place)); });
    std::fill_n(is_live, kPlaces, false);
    for (auto& own : limits) std::fill_n(own, kSide, F::kMagnitude);
    num_close = num_live = 0;
    places.for_each_pair([&](unsigned a, unsigned b) {
      const Key limit = pair_limits[pair_number(a, b)];
      if (limit == F::kMagnitude) return;
      is_live[a] = is_live[b] = true;
      const bool is_close = bit_cast<Work>(limit) < kCloseShare * spreads_[a] + kCloseShare * spreads_[b];
      if (is_close) close_pairs[num_close++] = {uint8_t(a), uint8_t(b)};
      else limits[a][b % kSide] = limits[b][a] = limit;
    });
    share_out(places);
    for (unsigned place = 0; place < kPlaces; ++place) {
      if (is_live[place]) live[num_live++] = place;
      else reaches[place] = bit_cast<Work>(F::kMagnitude);  // which no key exceeds
    }
    weigh_clients();
  }

 private:
  void share_out(const Places& places) {
    std::fill_n(reaches, kPlaces, 0);
    places.for_each([&](unsigned place) { reaches[place] = spreads_[place] / 2; });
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

  // By the inverse of the variance, so that a far client does not drag the centre.
  void weigh_clients() {
    if (!num_live) return;
    const auto spread = [&](unsigned i) { return double(spreads_[live[i]]); };
    unsigned best = 0;
    for (unsigned i = 0; i < num_live; ++i) best = spread(i) < spread(best) ? i : best;
    double shares[kPlaces], total = 0;
    for (unsigned i = 0; i < num_live; ++i) {
      // Clients with no spread may have no reach either, so one of them must be the centre exactly.
      const double ratio = spread(best) > 0 ? spread(best) / spread(i) : i == best;
      total += shares[i] = ratio > 0x1p-20 ? ratio * ratio : 0;
    }
    for (unsigned i = 0; i < num_live; ++i) weights[i] = shares[i] / total;
  }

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

  Work spreads_[kPlaces];
};

}  // namespace dimkrum::topk
