// A few columns of every row, read in place and widened to float64 a step at a time.
#pragma once

#include "columns/cpu/normal.h"
#include "columns/cpu/tasks.h"

namespace dimkrum::columns {

constexpr int64_t kTile = 256, kAhead = 256;  // columns
constexpr int64_t kRowsAtOnce = 16;
constexpr int kVectors = kTile / kLanes<double>;
constexpr int kStepVectors = simd::kBytes == 64 ? 4 : 2, kStep = kStepVectors * kLanes<double>;

// Up to kTile columns of one segment.
template <class Stored>
struct Tile {
  const Block& block;
  int64_t segment, offset, first, count;

  int64_t num_vectors() const { return ceil_div<int64_t>(count, kLanes<double>); }
  const Stored* row(int64_t row) const { return block.values<Stored>(segment, row) + offset; }

  // Calls visit(index of the step's first vector, read), where read(row, vectors) loads the step.
  template <class Visit>
  DIMKRUM_INLINE void for_each_step(Visit visit) const {
    int64_t at = 0;
    for (; at + kStep <= count; at += kStep) {
      visit(at / kLanes<double>, [at](const Stored* row, Wide* vectors) {
        for (size_t byte = 0; byte < kStep * sizeof *row; byte += kLineBytes)
          prefetch(uintptr_t(row + at) + kAhead * sizeof *row + byte);
        for (int i = 0; i < kStepVectors; ++i) vectors[i] = simd::load<double>(row + at + i * kLanes<double>);
      });
    }
    if (at == count) return;
    visit(at / kLanes<double>, [at, rest = count - at](const Stored* row, Wide* vectors) {
      Stored padded[kStep] = {};
      memcpy(padded, row + at, rest * sizeof *row);
      for (int i = 0; i < kStepVectors; ++i) vectors[i] = simd::load<double>(padded + i * kLanes<double>);
    });
  }

  void copy_row(int64_t which, Wide* to) const {
    for_each_step([to, from = row(which)](int64_t index, auto read) DIMKRUM_INLINE_LAMBDA { read(from, to + index); });
  }
};

template <class Visit>
void for_each_tile(const Block& block, int64_t first, int64_t last, Visit visit) {
  dispatch_dtype(block.dtype, [&](auto stored) {
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t column, int64_t count) {
      for (int64_t done = 0, width; done < count; done += width) {
        width = min_of(kTile - (column + done) % kDrawGroup, count - done);  // so that few draws are wasted
        visit(Tile<decltype(stored)>{block, segment, offset + done, column + done, width});
      }
    });
  });
}

}  // namespace dimkrum::columns
