// Order statistics of an array of keys.
#pragma once

#include "topk/cpu/lanes.h"

namespace dimkrum::topk {

constexpr int64_t kSelectCost = 16;  // one key's share of a selection, in comparisons of a gap

template <class Work>
KeyOf<Work> largest_key(const KeyOf<Work>* keys, int64_t count) {
  using L = KeyLanes<Work>;
  typename L::Keys most{};
  L::for_each(keys, count, [&](auto vector) { most = max_of(most, vector); });
  KeyOf<Work> largest = 0;
  for (int lane = 0; lane < L::kLanes; ++lane) largest = max_of(largest, most[lane]);
  return largest;
}

// Of whole vectors. A search that starts here, and not at zero, saves most of its bisections of the exponent.
template <class Work>
KeyOf<Work> least_key(const KeyOf<Work>* keys, int64_t count) {
  using L = KeyLanes<Work>;
  auto least = L::all(Format<Work>::kMagnitude);
  L::for_each(keys, count, [&](auto vector) { least = min_of(least, vector); });
  KeyOf<Work> smallest = least[0];
  for (int lane = 1; lane < L::kLanes; ++lane) smallest = min_of(smallest, least[lane]);
  return smallest;
}

template <class Work, class L = KeyLanes<Work>>
DIMKRUM_INLINE int64_t count_above(const KeyOf<Work>* keys, int64_t count, typename L::Keys pivot) {
  int64_t larger = 0;
  if constexpr (simd::kHasMasks) {
    L::for_each(keys, count, [&](auto vector) { larger += __builtin_popcount(simd::greater_bits(vector, pivot)); });
  } else {
    typename L::Keys by_lane{};
    L::for_each(keys, count, [&](auto vector) { simd::add_where(vector > pivot, by_lane, 1); });
    larger = sum_lanes(by_lane);  // a pair has at most 2^30 keys
  }
  return larger;
}

// The rank-th largest key, known to lie in [least, most]. A search by SIMD counts makes several passes, but
// with no branches it is several times as fast as std::nth_element.
template <class Work>
KeyOf<Work> kth_largest(const KeyOf<Work>* keys, int64_t count, int64_t rank, KeyOf<Work> least, KeyOf<Work> most) {
  using L = KeyLanes<Work>;
  int64_t num_from_least = count, num_above_most = 0;
  for (bool interpolates = false; least < most;) {
    const int64_t inside = num_from_least - num_above_most;
    const double share = interpolates ? (num_from_least - rank + 0.5) / inside : 0.5;
    const KeyOf<Work> middle = least + min_of<KeyOf<Work>>(share * (most - least), most - least - 1);
    const auto pivot = L::all(middle);
    const int64_t larger = count_above<Work>(keys, count, pivot);
    if (larger == rank - 1) {  // the answer is the largest of the rest
      typename L::Keys rest{};
      L::for_each(keys, count, [&](auto vector) { rest = max_of(rest, vector > pivot ? rest : vector); });
      KeyOf<Work> lanes[L::kLanes];
      simd::store_bytes(lanes, rest);
      return largest_key<Work>(lanes, L::kLanes);
    }
    if (larger >= rank) least = middle + 1, num_from_least = larger;
    else most = middle, num_above_most = larger;
    // A guess that did not halve the keys in doubt is followed by a bisection, which bounds the passes.
    interpolates = !interpolates || 2 * (num_from_least - num_above_most) <= inside;
  }
  return least;
}

}  // namespace dimkrum::topk
