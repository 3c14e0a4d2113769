// Sorts n vectors lane by lane, so that each lane sorts one column, with Batcher's odd-even merge network.
// It has no branches, so no input is slower than another.
#pragma once

#include <vector>

#include "columns/cpu/vectors.h"

namespace dimkrum::columns {

struct Comparator {
  uint16_t low, high;
};

template <class Work>
class Sorter {
 public:
  explicit Sorter(int64_t n);

  // Reads n vectors, `stride` apart, and writes them in order to `sorted`, which may be where they came from.
  void sort(const Vec<Work>* values, int64_t stride, Vec<Work>* sorted) const;

 private:
  int64_t n_;
  std::vector<Comparator> merges_;  // what is left once runs are sorted in registers
};

// The median of `n` sorted vectors, for the lanes of one float64 vector. Halves cannot overflow.
template <class Work>
DIMKRUM_INLINE Wide median_of(const Work* sorted, int64_t n) {
  return 0.5 * simd::load<double>(sorted + (n - 1) / 2 * kLanes<Work>) +
         0.5 * simd::load<double>(sorted + n / 2 * kLanes<Work>);
}

}  // namespace dimkrum::columns
