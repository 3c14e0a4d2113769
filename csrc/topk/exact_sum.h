// Sums of gaps with no rounding, so that the order of the terms cannot change a bit of the result.
//
// A gap |a - b| is handled as its key: its bits as a signed integer, which sort as the gaps do, with
// infinity and then NaN on top. A sum is a fixed-point number in units of the smallest subnormal, cut
// into 24-bit limbs. Each limb has a 64-bit word, so sums merge by plain or atomic addition, and carries
// wait until the end.
#pragma once

#include <type_traits>

#include "common/portability.h"

namespace dimkrum::topk {

constexpr int kLimbBits = 24;
constexpr uint64_t kLimbMask = (1u << kLimbBits) - 1;

template <class Work>
struct Format {
  static constexpr bool kWide = sizeof(Work) == 8;
  using Key = std::conditional_t<kWide, int64_t, int32_t>;
  static constexpr int kFractionBits = kWide ? 52 : 23, kMantissaBits = kFractionBits + 1;
  static constexpr int kUnitExponent = kWide ? -1074 : -149;
  static constexpr int kLimbs = kWide ? 96 : 16;
  static constexpr Key kImplicitBit = Key(1) << kFractionBits;
  static constexpr Key kInfinity = Key(kWide ? 2047 : 255) << kFractionBits;
  static constexpr Key kMagnitude = kInfinity | (kImplicitBit - 1);
};

template <class Work>
using KeyOf = typename Format<Work>::Key;

template <class Work>
DIMKRUM_INLINE KeyOf<Work> gap_key(Work a, Work b) {
  return bit_cast<KeyOf<Work>>(a - b) & Format<Work>::kMagnitude;
}

template <class Work>
struct ExactSum {
  using F = Format<Work>;
  uint64_t limbs[F::kLimbs];

  // Adds value * 2^position units, through add_to(limb, piece) so that it may be atomic.
  template <class AddTo>
  DIMKRUM_INLINE void add_shifted(uint64_t value, int position, AddTo add_to) {
    const int first = position / kLimbBits, shift = position % kLimbBits;
    add_to(limbs[first], (value << shift) & kLimbMask);
    value >>= kLimbBits - shift;
    for (int i = 1; i < 4; ++i, value >>= kLimbBits) add_to(limbs[first + i], value & kLimbMask);
  }

  DIMKRUM_INLINE void add_shifted(uint64_t value, int position) {
    add_shifted(value, position, [](uint64_t& limb, uint64_t piece) { limb += piece; });
  }

  DIMKRUM_INLINE static int position(KeyOf<Work> key) { return max_of(int(key >> F::kFractionBits), 1) - 1; }
  DIMKRUM_INLINE static uint64_t mantissa(KeyOf<Work> key) { return key - (KeyOf<Work>(position(key)) << F::kFractionBits); }

  DIMKRUM_INLINE void add(KeyOf<Work> key) { add_shifted(mantissa(key), position(key)); }

  DIMKRUM_INLINE void add_repeated(KeyOf<Work> key, uint64_t times) {
    for (int bit = 0; bit < F::kMantissaBits; bit += kLimbBits)
      add_shifted((mantissa(key) >> bit & kLimbMask) * times, position(key) + bit);
  }

  // The sum divided by `count`, from its top four limbs: at least 73 bits.
  DIMKRUM_INLINE double mean(int64_t count) {
    int top = 3;
    for (int i = 0; i + 1 < F::kLimbs; ++i) {
      limbs[i + 1] += limbs[i] >> kLimbBits;
      limbs[i] &= kLimbMask;
      if (i > 3 && limbs[i]) top = i;
    }
    const double leading = double(limbs[top] << kLimbBits | limbs[top - 1]) * 0x1p48 +
                           double(limbs[top - 2] << kLimbBits | limbs[top - 3]);
    // Two factors, since the scale alone may be out of a double's range.
    const int scale = (top - 3) * kLimbBits + F::kUnitExponent, half = scale >> 1;
    return leading / double(count) * power_of_two(half) * power_of_two(scale - half);
  }

  DIMKRUM_INLINE static double power_of_two(int exponent) { return bit_cast<double>(uint64_t(exponent + 1023) << 52); }
};

// The quick way to sum many gaps: those whose exponents lie in a window of kMantissaBits binades are added
// in two registers. Lanes is an unsigned key or a vector of them, and holds kMaxTerms terms.
template <class Work, class Lanes>
struct WindowSum {
  using F = Format<Work>;
  static constexpr int kMaxTerms = 256;
  Lanes low{}, high{};

  // `window` is the lowest biased exponent inside, at least 1. The result is unsigned: below wraps round.
  DIMKRUM_INLINE static Lanes offset(Lanes keys, Lanes window) { return (keys >> F::kFractionBits) - window; }

  // Adds the keys where `wanted` holds, which must lie inside the window for the sum to mean anything.
  template <class Mask>
  DIMKRUM_INLINE void add(Lanes keys, Lanes window, Mask wanted) {
    const Lanes shift = min_of(offset(keys, window), Lanes{} + F::kMantissaBits);
    const Lanes mantissa = wanted ? Lanes((keys & (F::kImplicitBit - 1)) | F::kImplicitBit) : Lanes{};
    low += (mantissa << shift) & (2 * F::kImplicitBit - 1);
    high += mantissa >> (F::kMantissaBits - shift);
  }
};

// The window for gaps of at least `least`, of which the largest seen is `largest`.
template <class Work>
DIMKRUM_INLINE int window_for(KeyOf<Work> least, KeyOf<Work> largest) {
  using F = Format<Work>;
  constexpr int kHeadroom = 3, kHighest = (F::kInfinity >> F::kFractionBits) - F::kMantissaBits;
  const int reaching_largest = int(largest >> F::kFractionBits) + kHeadroom - F::kMantissaBits;
  return min_of(max_of(max_of(int(least >> F::kFractionBits), reaching_largest), 1), kHighest);
}

}  // namespace dimkrum::topk
