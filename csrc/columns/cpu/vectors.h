// Small operations on vectors that several kernels share.
#pragma once

#include "common/simd.h"

namespace dimkrum::columns {

using simd::kLanes;
using simd::square_root;
using simd::Vec;
using Wide = Vec<double>;

template <class V>
DIMKRUM_INLINE V absolute(V values) { return V(Vec<uint64_t>(values) & ~Vec<uint64_t>(-V{})); }  // -0 is the sign bit

DIMKRUM_INLINE double sum_lanes(Wide values) {
  double sum = 0;
  for (int lane = 0; lane < kLanes<double>; ++lane) sum += values[lane];
  return sum;
}

// Notices NaN and infinity: x - x has no bit set for any other x.
class FiniteCheck {
 public:
  template <class V>
  DIMKRUM_INLINE void see(V values) { bits_ |= Vec<uint64_t>(values - values); }

  bool passed() const {
    uint64_t any = 0;
    for (int lane = 0; lane < kLanes<uint64_t>; ++lane) any |= bits_[lane];
    return !any;
  }

 private:
  Vec<uint64_t> bits_ = {};
};

// Calls visit(index, vector) for `count` values, the last vector padded with zeros. On the way it prefetches
// the values `ahead` places on: kernels take turns among more rows than the hardware's prefetcher follows.
template <class Work, class Stored, class Visit>
DIMKRUM_INLINE void read_run(const Stored* values, int64_t count, int64_t ahead, Visit visit) {
  constexpr int kLine = 64 / sizeof(Stored), kPerLine = max_of(kLine / kLanes<Work>, 1);
  int64_t index = 0;
  while ((index + kPerLine) * kLanes<Work> <= count) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(values) + (index * kLanes<Work> + ahead) * sizeof(Stored)), 0, 2);
#pragma GCC unroll 16
    for (int step = 0; step < kPerLine; ++step, ++index) visit(index, simd::load<Work>(values + index * kLanes<Work>));
  }
  for (; index * kLanes<Work> < count; ++index)
    visit(index, simd::load_first<Work>(values + index * kLanes<Work>, count - index * kLanes<Work>));
}

}  // namespace dimkrum::columns
