// The one or two middle values of each column, without sorting it. No input is slower than another.
//
// Both finders take kVectors neighbouring vectors of n rows, `stride` vectors apart, and call meanwhile()
// kTurns times. The upper value is found only if asked for, and n is then even.
#pragma once

#include <limits>

#include "columns/cpu/sorter.h"
#include "columns/cpu/tasks.h"

namespace dimkrum::columns {

template <class Work>
struct Middle {
  Vec<Work> lower, upper;
};

// Sorts the two halves of a column. Pairing one with the reverse of the other then parts the low values from the high.
template <class Work>
class MiddleOfHalves {
 public:
  static constexpr int kVectors = 1, kTurns = 2;

  explicit MiddleOfHalves(int64_t n) : half_(n / 2), odd_(n % 2), longer_(n - n / 2), shorter_(n / 2) {}

  Vec<Work>* allocate(Arena& arena) const { return arena.take<Vec<Work>>(2 * half_ + odd_); }

  template <class Meanwhile>
  DIMKRUM_INLINE void find(const Vec<Work>* values, int64_t stride, Vec<Work>* sorted, bool, Middle<Work>* found,
                           Meanwhile meanwhile) const {
    const int64_t split = half_ + odd_;
    meanwhile();
    longer_.sort(values, stride, sorted);
    meanwhile();
    shorter_.sort(values + split * stride, stride, sorted + split);
    const Vec<Work>*rising = sorted + odd_, *falling = sorted + split + half_ - 1;
    Vec<Work> lower = odd_ ? sorted[0] : min_of(*rising, *falling), upper = max_of(*rising, *falling);
    for (int64_t i = 0; i < half_; ++i)
      lower = max_of(lower, min_of(rising[i], falling[-i])), upper = min_of(upper, max_of(rising[i], falling[-i]));
    *found = {lower, upper};
  }

 private:
  int64_t half_, odd_;
  Sorter<Work> longer_, shorter_;
};

// Finds the lower value a bit at a time, by counting the rows below a trial value. The cost for each row does not
// grow with n. Values are cut into 16-bit digits, so that a vector compares two or four times as many at once.
template <class Work>
class MiddleByCounting {
  using Digits = Vec<int16_t>;
  using Word = std::conditional_t<sizeof(Work) == 8, uint64_t, uint32_t>;
  using Words = Vec<Word>;
  static constexpr int kDigits = sizeof(Work) / 2, kDigitBits = 16;
  static constexpr int16_t kLeast = INT16_MIN, kMost = INT16_MAX;

 public:
  static constexpr int kVectors = kDigits, kTurns = kDigits * kDigitBits;

  explicit MiddleByCounting(int64_t n) : n_(n) {}

  Digits* allocate(Arena& arena) const { return arena.take<Digits>(kDigits * n_); }

  template <class Meanwhile>
  DIMKRUM_INLINE void find(const Vec<Work>* values, int64_t stride, Digits* digits, bool wants_upper, Middle<Work>* found,
                           Meanwhile meanwhile) const {
    const int64_t n = n_;
    for (int64_t row = 0; row < n; ++row) {
      Digits own[kDigits];
      unrolled<kDigits>([&](int v) DIMKRUM_INLINE_LAMBDA { own[v] = Digits(values[row * stride + v]); });
      regroup(own), reorder(own, own[kDigits - 1]);
      unrolled<kDigits>([&](int place) DIMKRUM_INLINE_LAMBDA { digits[place * n + row] = own[place]; });
    }
    const int16_t rank = (n - 1) / 2;
    Digits lower[kDigits];
    for (int place = kDigits - 1; place >= 0; --place) {
      Digits* own = digits + place * n;
      Digits digit = Digits{} + kLeast;
      for (int bit = kDigitBits - 1; bit >= 0; --bit) {
        meanwhile();
        const int16_t flipped = 1 << bit;
        const Digits trial = digit ^ flipped;
        digit = count_below(own, trial) > rank ? digit : trial;
      }
      lower[place] = digit;
      // A row that differs here is below or above the answer whatever its later digits, so they move to that end.
      for (int later = 0; later < place; ++later)
        for (int64_t row = 0; row < n; ++row) {
          Digits& next = digits[later * n + row];
          next = own[row] == digit ? next : (own[row] < digit) ^ kMost;
        }
    }
    reorder(lower, lower[kDigits - 1]), regroup(lower);
    for (int v = 0; v < kVectors; ++v) found[v].lower = Vec<Work>(lower[v]);
    if (wants_upper) find_upper(values, stride, found);
  }

 private:
  // Transposes each word's digits across the vectors, so that vector p holds digit p of all. It is its own inverse.
  DIMKRUM_INLINE static void regroup(Digits (&vectors)[kDigits]) {
    unrolled<kDigits / 2>([&](int level) DIMKRUM_INLINE_LAMBDA {
      const int span = 1 << level, shift = kDigitBits * span;
      const Word low = Word(level ? 0xffffffff : 0x0000ffff0000ffff);
      unrolled<kDigits>([&](int v) DIMKRUM_INLINE_LAMBDA {
        if (v & span) return;
        const Words a = Words(vectors[v]), b = Words(vectors[v + span]);
        vectors[v] = Digits((a & low) | (b << shift & ~low)), vectors[v + span] = Digits((a >> shift & low) | (b & ~low));
      });
    });
  }

  // Between a float's digits and signed ones that sort as it does. It keeps the sign, so it is its own inverse.
  DIMKRUM_INLINE static void reorder(Digits (&digits)[kDigits], Digits top) {
    const Digits negative = top >> (kDigitBits - 1);
    unrolled<kDigits>([&](int place) DIMKRUM_INLINE_LAMBDA {
      digits[place] ^= place == kDigits - 1 ? negative & kMost : negative ^ kLeast;
    });
  }

  DIMKRUM_INLINE Digits count_below(const Digits* digits, Digits trial) const {
    constexpr int kAtOnce = 8, kSums = 4;
    Digits counts[kSums] = {};
    const auto count = [trial](Digits own, Digits& sum) DIMKRUM_INLINE_LAMBDA {
      if constexpr (simd::kHasMasks) simd::add_where(own < trial, sum, int16_t{1});
      else sum -= own < trial;
    };
    const Digits* const end = digits + n_;
    for (; end - digits >= kAtOnce; digits += kAtOnce)
      unrolled<kAtOnce>([&](int i) DIMKRUM_INLINE_LAMBDA { count(digits[i], counts[i % kSums]); });
    for (; digits < end; ++digits) count(*digits, counts[0]);
    return (counts[0] + counts[1]) + (counts[2] + counts[3]);
  }

  // It is the least value above the lower one, unless that one is repeated.
  DIMKRUM_INLINE void find_upper(const Vec<Work>* values, int64_t stride, Middle<Work>* found) const {
    const Vec<Work> infinity = Vec<Work>{} + std::numeric_limits<Work>::infinity();
    Vec<Work> least[kVectors];
    Words num_above[kVectors] = {};
    std::fill_n(least, kVectors, infinity);
    for (int64_t row = 0; row < n_; ++row)
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        const Vec<Work> own = values[row * stride + v];
        const auto above = own > found[v].lower;
        least[v] = min_of(above ? own : infinity, least[v]), simd::add_where(above, num_above[v], 1);
      });
    for (int v = 0; v < kVectors; ++v) found[v].upper = num_above[v] == Word(n_ / 2) ? least[v] : found[v].lower;
  }

  int64_t n_;
};

}  // namespace dimkrum::columns
