// Two ways to add the finite keys above a bound to an exact sum, a vector at a time.
//
// add(keys) takes at most kMaxSummedVectors vectors. finish(replay) completes the sum and returns the number of
// its terms; it may call replay(visit), which must show every vector again.
#pragma once

#include "topk/cpu/lanes.h"

namespace dimkrum::topk {

constexpr int kMaxSummedVectors = 128;  // float64 has eight lanes of 2^53 to add up in 64 bits

// For float32 keys of any magnitudes. Each goes, as two pieces, into vectors that stand for the sum's limbs.
class LimbSum : KeyLanes<float> {
  static constexpr int kLimbs = 253 / kLimbBits + 2;
  static_assert(kLimbBits == F::kMantissaBits);

 public:
  LimbSum(int64_t bound, ExactSum<float>& sum) : bound_(all(bound)), sum_(sum) {}

  DIMKRUM_INLINE void add(Keys keys) {
    const Unsigned position = max_of(Unsigned(keys) >> F::kFractionBits, Unsigned{} + 1) - 1;
    const Unsigned mantissa = keys > bound_ ? Unsigned(keys) - (position << F::kFractionBits) : Unsigned{};
    // The products fit in 16 bits, which multiply faster. 171 / 4096 divides these positions by 24.
    using Halves = simd::Vec<uint16_t>;
    const Unsigned limb = Unsigned(Halves(position) * 171 >> 12), shift = position - Unsigned(Halves(limb) * kLimbBits);
    pieces_[count_++] = {limb, (mantissa << shift) & uint32_t(kLimbMask), mantissa >> (kLimbBits - shift)};
    simd::add_where(keys > bound_, terms_, 1);
  }

  template <class Replay>
  DIMKRUM_INLINE int64_t finish(Replay) {
    // Low and high pieces are summed apart, so that each sum waits for one addition a vector.
    Unsigned low[kLimbs] = {}, high[kLimbs] = {};
    for (int at = 0; at < count_; ++at)
      unrolled<kLimbs - 1>([&](int i) DIMKRUM_INLINE_LAMBDA {
        const Pieces& pieces = pieces_[at];
        simd::add_where(pieces.limb == uint32_t(i), low[i], pieces.low);
        simd::add_where(pieces.limb == uint32_t(i), high[i + 1], pieces.high);
      });
    unrolled<kLimbs>([&](int i) DIMKRUM_INLINE_LAMBDA { sum_.limbs[i] += total(low[i] + high[i]); });
    return total(terms_);
  }

 private:
  struct Pieces { Unsigned limb, low, high; };

  const Keys bound_;
  ExactSum<float>& sum_;
  Keys terms_{};
  int count_ = 0;
  Pieces pieces_[kMaxSummedVectors];
};

// Three times as fast, for keys that nearly all lie in one window of binades.
template <class Work>
class SumAbove : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Keys, typename L::Unsigned;

 public:
  SumAbove(int64_t bound, int64_t largest_expected, ExactSum<Work>& sum)
      : window_(window_for<Work>(bound, largest_expected)),
        bound_(L::all(bound)),
        below_window_(L::all(max_of<int64_t>(bound, (int64_t(window_) << F::kFractionBits) - 1))),
        sum_(sum) {}

  DIMKRUM_INLINE void add(Keys keys) {
    quick_.add(Unsigned(keys), Unsigned(L::all(window_)), keys > below_window_);
    simd::add_where(keys > bound_, counts_, 1);
    simd::add_where(keys > below_window_, counts_, 1 << 16);
    most_ = max_of(most_, keys);
  }

  template <class Replay>
  DIMKRUM_INLINE int64_t finish(Replay replay) {
    const uint64_t counts = L::total(counts_), above = counts & 0xffff;
    const bool past_window = simd::greater_bits(most_, L::all((int64_t(window_ + F::kMantissaBits) << F::kFractionBits) - 1));
    const int64_t num_outside = past_window ? above : above - (counts >> 16);
    if constexpr (!F::kWide)
      if ((spread_too_far = num_outside > kMostAddedSingly)) {
        LimbSum whole(bound_[0], sum_);
        replay([&](Keys keys) { whole.add(keys); });
        return whole.finish(replay);
      }
    if (!past_window) {
      sum_.add_shifted(L::total(quick_.low), window_ - 1);
      sum_.add_shifted(L::total(quick_.high), window_ - 1 + F::kMantissaBits);
    }
    if (num_outside) {
      const Keys summed_above = past_window ? L::all(F::kInfinity) : below_window_;
      KeyOf<Work> outside[(kMaxSummedVectors + 1) * L::kLanes];
      int count = 0;
      replay([&](Keys keys) {
        count += simd::compress(outside + count, keys, simd::greater_bits(keys, bound_) & ~simd::greater_bits(keys, summed_above));
      });
      for (int i = 0; i < count; ++i) sum_.add(outside[i]);
    }
    return above;
  }

  bool spread_too_far = false;  // finish() had to start again with a LimbSum

 private:
  static constexpr int kMostAddedSingly = 96;

  const int window_;
  const Keys bound_, below_window_;
  ExactSum<Work>& sum_;
  WindowSum<Work, Unsigned> quick_;
  Keys counts_{}, most_{};  // the keys above `bound`, plus 2^16 for each that is not below the window
};

}  // namespace dimkrum::topk
