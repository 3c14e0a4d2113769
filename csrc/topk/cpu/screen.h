// Finds the few columns in which some pair's gap can pass its limit, at a cost for each client and not each pair.
//
// Each client gets a reach, such that no two reaches add up to more than that pair's limit. A gap past its
// limit then parts the two clients' intervals [value - reach, value + reach]. So a column is harmless if the
// highest of the lower ends is below the lowest of the upper ends. Rounding can make two ends equal, but cannot
// swap them.
#pragma once

#include <algorithm>
#include <limits>

#include "topk/cpu/lanes.h"

namespace dimkrum::topk {

// What two reaches may add up to: a little less than their limit, to cover their rounding.
template <class Work, class Values>
DIMKRUM_INLINE Values room_under(Values limit) { return limit * Work(1 - 0x1p-20); }

template <class Work>
class Reaches {
  static constexpr Work kLargest = std::numeric_limits<Work>::max();

 public:
  explicit Reaches(int num_rows) : num_rows_(num_rows) {
    for (int row = 0; row < num_rows; ++row) std::fill_n(room_[row], num_rows, kLargest);
  }

  void set_limit(int a, int b, KeyOf<Work> limit) {
    if (limit < Format<Work>::kInfinity) room_[a][b] = room_[b][a] = room_under<Work>(bit_cast<Work>(limit));
  }

  void share_out(Work* reaches) const {
    for (int row = 0; row < num_rows_; ++row) reaches[row] = *std::min_element(room_[row], room_[row] + num_rows_) / 2;
    // Each row in turn takes all that its partners leave, so that one far client does not narrow the others.
    for (int row = 0; row < num_rows_; ++row) {
      Work reach = kLargest;
      for (int other = 0; other < num_rows_; ++other) reach = min_of(reach, room_[row][other] - reaches[other]);
      reaches[row] = reach;
    }
  }

 private:
  int num_rows_;
  Work room_[kMaxRows][kMaxRows];
};

// The inner ends of the intervals of a group of clients, over a step of columns.
template <class Work>
class Overlap : KeyLanes<Work> {
  using KeyLanes<Work>::kLanes, KeyLanes<Work>::kStepVectors;
  using Values = simd::Vec<Work>;
  static constexpr Work kInfinity = std::numeric_limits<Work>::infinity();

 public:
  DIMKRUM_INLINE Overlap() {
    unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
      to_[v] = Values{} + kInfinity, from_[v] = -to_[v], poison_[v] = Values{};
    });
  }

  DIMKRUM_INLINE void add(int v, Values values, Work reach) {
    from_[v] = max_of(from_[v], values - reach), to_[v] = min_of(to_[v], values + reach);
    poison_[v] += values * 0;
  }

  // Bit i is set unless, in column i, each interval of this group starts before each of `other` ends.
  DIMKRUM_INLINE uint64_t may_lie_above(const Overlap& other) const {
    uint64_t columns = 0;
    unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
      columns |= uint64_t(simd::not_less_bits(from_[v] + poison_[v], other.to_[v])) << v * kLanes;
    });
    return columns;
  }

 private:
  Values from_[kStepVectors], to_[kStepVectors];
  Values poison_[kStepVectors];  // NaN once a value was not finite, which the two ends could forget
};

// Copies the same few columns out of each row's step.
template <class Work>
class ColumnPicker : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using L::kLanes;

 public:
  DIMKRUM_INLINE explicit ColumnPicker(uint64_t columns) : count(__builtin_popcountll(columns)), columns_(columns) {}

  static constexpr int kSpare = max_of(kLanes, 4);
  const int count;

  // place(row) gives the row's aligned step, and where its columns go, with room to run kSpare past their count.
  template <class Place>
  DIMKRUM_INLINE void copy(int num_rows, Place place) const {
    typename L::Key order[L::kStep + kLanes];
#if defined(__AVX512F__)
    const auto lanes = L::counting();
    int done = 0;
    unrolled<L::kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
      done += simd::compress(order + done, lanes + v * kLanes, columns_ >> v * kLanes & ((1u << kLanes) - 1));
    });
    done = 0;
    do {
      const auto chosen = simd::load_bytes<typename L::Keys>(order + done);  // lanes past `count` are never used
      for (int row = 0; row < num_rows; ++row) {
        const auto [step, to] = place(row);
        const auto* from = reinterpret_cast<const simd::Vec<Work>*>(step);
        const auto front = simd::pick(from[0], from[1], chosen), back = simd::pick(from[2], from[3], chosen);
        simd::store_bytes(to + done, chosen < 2 * kLanes ? front : back);
      }
    } while ((done += kLanes) < count);
#else
    // Rounding the count up keeps the loop's length, and so its branch, predictable.
    constexpr int kAtOnce = 4;
    uint64_t left = columns_;
    int done = 0;
    do {
      for (int i = 0; i < kAtOnce; ++i, left &= left - 1) order[i] = __builtin_ctzll(left | uint64_t{1} << (L::kStep - 1));
      for (int row = 0; row < num_rows; ++row) {
        const auto [step, to] = place(row);
        for (int i = 0; i < kAtOnce; ++i) to[done + i] = step[order[i]];
      }
    } while ((done += kAtOnce) < count);
#endif
  }

 private:
  uint64_t columns_;
};

}  // namespace dimkrum::topk
