// A few columns of several rows, converted and side by side in cache. Kernels that work on a panel need not
// know the dtype, the alignment or where one tensor ends.
#pragma once

#include "columns/cpu/tasks.h"
#include "columns/cpu/vectors.h"

namespace dimkrum::columns {

template <class Work>
class Panel {
 public:
  Panel(Arena& arena, int64_t num_rows, int64_t num_vectors)
      : width_(num_vectors * kLanes<Work>),
        stride_(num_vectors + 1),  // room for a store that starts within the last vector
        vectors_(arena.take<Vec<Work>>(num_rows * stride_)) {}

  int64_t width() const { return width_; }
  int64_t stride() const { return stride_; }
  Vec<Work>* row(int64_t place) const { return vectors_ + place * stride_; }

  // Copies columns [first, last) of `num_rows` rows to the places from `place`, with zeros up to a whole vector.
  // Returns whether all are finite, if asked to check.
  template <bool kCheck>
  bool fill(const Block& block, int64_t first, int64_t last, int64_t first_row, int64_t num_rows, int64_t place = 0) {
    bool finite = true;
    dispatch_dtype(block.dtype, [&](auto stored) {
      block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t column, int64_t count) {
        FiniteCheck check;
        for (int64_t i = 0; i < num_rows; ++i) {
          Work* to = reinterpret_cast<Work*>(row(place + i)) + (column - first);
          const auto* from = block.values<decltype(stored)>(segment, first_row + i) + offset;
          read_run<Work>(from, count, width_, [&check, to](int64_t index, Vec<Work> values) {
            if constexpr (kCheck) check.see(values);
            simd::store_bytes(to + index * kLanes<Work>, values);
          });
        }
        finite &= check.passed();
      });
    });
    if ((last - first) % kLanes<Work>) {
      for (int64_t i = 0; i < num_rows; ++i)
        simd::store_bytes(reinterpret_cast<Work*>(row(place + i)) + (last - first), Vec<Work>{});
    }
    return finite;
  }

 private:
  int64_t width_, stride_;
  Vec<Work>* vectors_;
};

// Vectors in each row of a panel of all `n` rows: long enough to stream well, and short enough for L2.
inline int64_t panel_vectors(int64_t n, Limits limits) {
  const int64_t row_bytes = min_of<int64_t>(limits.scratch_bytes / 4, 256 << 10) / n;
  return std::clamp<int64_t>(row_bytes / simd::kBytes, 1, 512 / simd::kBytes);
}

}  // namespace dimkrum::columns
