// Vectors of keys, and the sizes that the CPU stages share.
#pragma once

#include "common/simd.h"
#include "topk/job.h"

namespace dimkrum::topk {

constexpr int kTileSize = 16, kMaxRows = 2 * kTileSize;  // clients on one side of a tile, and on both

// Waking a thread costs about as much as comparing this many gaps.
constexpr int64_t kGapsPerThread = 1 << 20;

inline int threads_for(int64_t gaps, const Context& context) {
  return min_of(gaps / kGapsPerThread + 1, context.num_threads);
}

template <class V>
DIMKRUM_INLINE auto sum_lanes(V vector) {
  constexpr int kHalf = sizeof vector / sizeof vector[0] / 2;
  if constexpr (kHalf == 1) {
    return vector[0] + vector[1];
  } else {
    struct Halves { simd::Vec<std::decay_t<decltype(vector[0])>, kHalf> first, second; };
    const auto halves = bit_cast<Halves>(vector);  // which stay in vector registers
    return sum_lanes(halves.first + halves.second);
  }
}

template <class Work, int StepVectors = 4>
struct KeyLanes {
  using F = Format<Work>;
  using Key = KeyOf<Work>;
  using Keys = simd::Vec<Key>;
  using Unsigned = simd::Vec<std::make_unsigned_t<Key>>;
  static constexpr int kLanes = simd::kLanes<Work>;
  // A client's step of the scan stays in registers.
  static constexpr int kStepVectors = StepVectors, kStep = kStepVectors * kLanes;

  DIMKRUM_INLINE static Keys all(int64_t key) { return Keys{} + Key(key); }
  DIMKRUM_INLINE static Keys gaps(simd::Vec<Work> a, simd::Vec<Work> b) { return Keys(a - b) & F::kMagnitude; }

  DIMKRUM_INLINE static Keys counting() {
    Keys lanes;
    unrolled<kLanes>([&](int lane) DIMKRUM_INLINE_LAMBDA { lanes[lane] = lane; });
    return lanes;
  }

  // The sum of the lanes, in 64 bits.
  template <class V>
  DIMKRUM_INLINE static uint64_t total(V vector) {
    return sum_lanes(__builtin_convertvector(vector, simd::Vec<uint64_t, kLanes>));
  }

  // Calls visit(keys) over an array. Lanes past its end are zero.
  template <class Visit>
  DIMKRUM_INLINE static void for_each(const Key* keys, int64_t count, Visit visit) {
    int64_t at = 0;
#pragma GCC unroll 4
    for (; at + kLanes <= count; at += kLanes) visit(simd::load_bytes<Keys>(keys + at));
    if (at < count) visit(Keys(simd::load_first<Work>(reinterpret_cast<const Work*>(keys + at), count - at)));
  }
};

// A two-sided scan has no screen to keep in registers, so narrow vectors can take twice as many to a step, which
// halves the step's fixed costs.
template <class Work, bool kTwoSided>
using ScanLanes = KeyLanes<Work, (kTwoSided && simd::kBytes < 64) ? 8 : 4>;

}  // namespace dimkrum::topk
