// Small operations on vectors that several kernels share.
#pragma once

#include "common/simd.h"

namespace dimkrum::columns {

using simd::kLanes;
using simd::square_root;
using simd::Vec;
using Wide = Vec<double>;

template <class V>
DIMKRUM_INLINE V absolute(V values) {
  return V(Vec<uint64_t>(values) & ~Vec<uint64_t>(-V{}));
}  // -0 is the sign bit

DIMKRUM_INLINE double sum_lanes(Wide values) {
  double sum = 0;
  for (int lane = 0; lane < kLanes<double>; ++lane) sum += values[lane];
  return sum;
}

// Notices NaN and infinity: x - x has no bit set for any other x.
class FiniteCheck {
 public:
  template <class V>
  DIMKRUM_INLINE void see(V values) {
    bits_ |= Vec<uint64_t>(values - values);
  }

  bool passed() const {
    uint64_t any = 0;
    for (int lane = 0; lane < kLanes<uint64_t>; ++lane) any |= bits_[lane];
    return !any;
  }

 private:
  Vec<uint64_t> bits_ = {};
};

// Kernels take turns among more rows than the hardware's prefetcher follows. `address` need not be valid.
DIMKRUM_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
  asm volatile("");  // or GCC may delete a loop that does nothing else
}

}  // namespace dimkrum::columns
