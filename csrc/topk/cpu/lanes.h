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

  template <class V>
  DIMKRUM_INLINE static uint64_t total(V vector) {
    uint64_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
    return sum;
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
        past_window_(L::all(int64_t(window_ + F::kMantissaBits) << F::kFractionBits)),
        sum_(sum) {}

  DIMKRUM_INLINE void add(Keys keys) {
    const auto inside = (keys > below_window_) & (keys < past_window_);
    quick_.add(Unsigned(keys), Unsigned(L::all(window_)), inside);
    count_ = keys > bound_ ? count_ + 1 : count_;
    const uint32_t inside_bits = simd::greater_bits(keys, below_window_) & simd::greater_bits(past_window_, keys);
    if (const uint32_t outside = simd::greater_bits(keys, bound_) & ~inside_bits; __builtin_expect(outside, 0))
      nonfinite |= add_outside(keys, outside, sum_);
  }

  // Completes the sum, and returns the number of its terms.
  DIMKRUM_INLINE int64_t finish() {
    sum_.add_shifted(L::total(quick_.low), window_ - 1);
    sum_.add_shifted(L::total(quick_.high), window_ - 1 + F::kMantissaBits);
    return L::total(count_);
  }

  bool nonfinite = false;

 private:
  DIMKRUM_INLINE static bool add_outside(Keys keys, uint32_t lanes, ExactSum<Work>& sum) {
    KeyOf<Work> outside[L::kLanes];
    const int count = simd::compress(outside, keys, lanes);
    for (int i = 0; i < count; ++i) {
      if (outside[i] >= F::kInfinity) return true;
      sum.add(outside[i]);
    }
    return false;
  }

  const int window_;
  const Keys bound_, below_window_, past_window_;
  ExactSum<Work>& sum_;
  WindowSum<Work, Unsigned> quick_;
  Keys count_{};
};

}  // namespace dimkrum::topk
