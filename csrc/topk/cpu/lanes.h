// Vectors of keys, and the exact sum of those above a bound.
#pragma once

#include "common/simd.h"
#include "topk/job.h"

namespace dimkrum::topk {

// Waking a thread costs about as much as comparing this many gaps.
constexpr int64_t kGapsPerThread = 1 << 20;

inline int threads_for(int64_t gaps, const Context& context) {
  return min_of(gaps / kGapsPerThread + 1, context.num_threads);
}

template <class Work>
struct KeyLanes {
  using F = Format<Work>;
  using Key = KeyOf<Work>;
  using Keys = simd::Vec<Key>;
  using Unsigned = simd::Vec<std::make_unsigned_t<Key>>;
  static constexpr int kLanes = simd::kLanes<Work>;

  DIMKRUM_INLINE static Keys all(int64_t key) { return Keys{} + Key(key); }
  DIMKRUM_INLINE static Keys gaps(simd::Vec<Work> a, simd::Vec<Work> b) { return Keys(a - b) & F::kMagnitude; }

  // The sum of the lanes, in 64 bits. Adding halves of the vector keeps it in vector registers.
  template <int Lanes = kLanes, class V>
  DIMKRUM_INLINE static uint64_t total(V vector) {
    const auto wide = __builtin_convertvector(vector, simd::Vec<uint64_t, Lanes>);
    if constexpr (Lanes == 2) {
      return wide[0] + wide[1];
    } else {
      struct Halves { simd::Vec<uint64_t, Lanes / 2> first, second; };
      const auto halves = bit_cast<Halves>(wide);
      return total<Lanes / 2>(halves.first + halves.second);
    }
  }

  // Calls visit(keys) over an array. Lanes past its end are zero.
  template <class Visit>
  DIMKRUM_INLINE static void for_each(const Key* keys, int64_t count, Visit visit) {
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) visit(simd::load_bytes<Keys>(keys + at));
    if (at < count) visit(Keys(simd::load_first<Work>(reinterpret_cast<const Work*>(keys + at), count - at)));
  }
};

// Adds the keys above `bound` to `sum`, a vector at a time, for at most kMaxVectors vectors.
template <class Work>
class SumAbove : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Keys, typename L::Unsigned;

 public:
  static constexpr int kMaxVectors = 128;  // float64 has eight lanes of 2^53 to add up in 64 bits

  SumAbove(int64_t bound, int64_t largest_expected, ExactSum<Work>& sum)
      : window_(window_for<Work>(bound, largest_expected)),
        bound_(L::all(bound)),
        below_window_(L::all(max_of<int64_t>(bound, (int64_t(window_) << F::kFractionBits) - 1))),
        sum_(sum) {}

  DIMKRUM_INLINE void add(Keys keys) {
    quick_.add(Unsigned(keys), Unsigned(L::all(window_)), keys > below_window_);
    counts_ = keys > bound_ ? counts_ + 1 : counts_;
    counts_ = keys > below_window_ ? counts_ + (1 << 16) : counts_;
    most_ = max_of(most_, keys);
  }

  // Completes the sum, and returns the number of its terms. In the rare case that a key lay outside the
  // window, replay(visit) must show every vector again.
  template <class Replay>
  DIMKRUM_INLINE int64_t finish(Replay replay) {
    const uint64_t counts = L::total(counts_), above = counts & 0xffff;
    const bool past_window = simd::greater_bits(most_, L::all((int64_t(window_ + F::kMantissaBits) << F::kFractionBits) - 1));
    nonfinite = simd::greater_bits(most_, L::all(F::kInfinity - 1));
    if (!past_window) {
      sum_.add_shifted(L::total(quick_.low), window_ - 1);
      sum_.add_shifted(L::total(quick_.high), window_ - 1 + F::kMantissaBits);
    }
    if (!nonfinite && (past_window || above != counts >> 16)) {
      const Keys summed_above = past_window ? L::all(F::kInfinity) : below_window_;
      KeyOf<Work> outside[(kMaxVectors + 1) * L::kLanes];
      int count = 0;
      replay([&](Keys keys) {
        count += simd::compress(outside + count, keys, simd::greater_bits(keys, bound_) & ~simd::greater_bits(keys, summed_above));
      });
      add_each(outside, count, sum_);
    }
    return above;
  }

  bool nonfinite = false;

 private:
  // Many float32 keys are first summed in bins of a few binades, at one addition each.
  static void add_each(const KeyOf<Work>* keys, int count, ExactSum<Work>& sum) {
    constexpr int kBinades = 8, kBins = 256 / kBinades;
    if (F::kWide || count < kBins) {
      for (int i = 0; i < count; ++i) sum.add(keys[i]);
      return;
    }
    uint64_t bins[kBins] = {};
    for (int i = 0; i < count; ++i) {
      const unsigned position = sum.position(keys[i]);
      bins[position / kBinades] += sum.mantissa(keys[i]) << position % kBinades;
    }
    for (int bin = 0; bin < kBins; ++bin)
      if (bins[bin]) sum.add_shifted(bins[bin], bin * kBinades);
  }

  const int window_;
  const Keys bound_, below_window_;
  ExactSum<Work>& sum_;
  WindowSum<Work, Unsigned> quick_;
  Keys counts_{}, most_{};  // the keys above `bound`, plus 2^16 for each that is not below the window
};

}  // namespace dimkrum::topk
