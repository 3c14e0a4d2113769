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
        vectors_(arena.take<Vec<Work>>(num_rows * stride_)),
        upcoming_(arena.take<uintptr_t>(num_rows)) {}

  int64_t width() const { return width_; }
  int64_t stride() const { return stride_; }
  Vec<Work>* row(int64_t place) const { return vectors_ + place * stride_; }

  // Copies columns [first, last) of `num_rows` rows to the places from `place`, with zeros up to a whole vector.
  // Returns whether all are finite, if asked to check.
  template <bool kCheck>
  bool fill(const Block& block, int64_t first, int64_t last, int64_t first_row, int64_t num_rows, int64_t place = 0) {
    bool finite = true;
    dispatch_dtype(block.dtype, [&](auto stored) {
      row_bytes_ = width_ * sizeof stored;
      block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t column, int64_t count) {
        finite &=
            copy<kCheck, decltype(stored)>(block, segment, offset, count, first_row, num_rows, place, column - first);
      });
    });
    if ((last - first) % kLanes<Work>) {
      for (int64_t i = 0; i < num_rows; ++i)
        simd::store_bytes(reinterpret_cast<Work*>(row(place + i)) + (last - first), Vec<Work>{});
    }
    return finite;
  }

  // Starts to fetch what the next fill will copy to some places. Called between pieces of arithmetic, it keeps
  // memory busy meanwhile.
  void prefetch_rows(int64_t first_place, int64_t last_place) const {
    for (int64_t place = first_place; place < last_place; ++place)
      for (int64_t byte = 0; byte < row_bytes_; byte += kLineBytes) prefetch(upcoming_[place] + byte + kLineBytes - 1);
  }

 private:
  template <bool kCheck, class Stored>
  __attribute__((noinline)) bool copy(const Block block, int64_t segment, int64_t offset, int64_t count,
                                      int64_t first_row, int64_t num_rows, int64_t place, int64_t column) {
    FiniteCheck check;
    const int64_t whole = count / kLanes<Work> * kLanes<Work>, stride = stride_ * kLanes<Work>;
    Work* to = reinterpret_cast<Work*>(row(place)) + column;
    uintptr_t* upcoming = upcoming_ + place;
    for (int64_t i = 0; i < num_rows; ++i, to += stride) {
      const Stored* from = block.values<Stored>(segment, first_row + i) + offset;
      const auto keep = [&](int64_t at, Vec<Work> values) {
        if constexpr (kCheck) check.see(values);
        simd::store_bytes(to + at, values);
      };
#pragma GCC unroll 4
      for (int64_t at = 0; at < whole; at += kLanes<Work>) keep(at, simd::load<Work>(from + at));
      if (whole < count) keep(whole, simd::load_first<Work>(from + whole, count - whole));
      upcoming[i] = uintptr_t(from + count);
    }
    return check.passed();
  }

  int64_t width_, stride_, row_bytes_ = 0;
  Vec<Work>* vectors_;
  uintptr_t* upcoming_;
};

// Vectors in each row of a panel of all `n` rows: a few rows stay in L1, and many in L2.
inline int64_t panel_vectors(int64_t n, Limits limits) {
  const int64_t row_bytes = min_of<int64_t>(limits.scratch_bytes / 4, 256 << 10) / n;
  return std::clamp<int64_t>(row_bytes / simd::kBytes, 1, (n <= 32 ? 512 : 1024) / simd::kBytes);
}

}  // namespace dimkrum::columns
