// Matrices that are rounded to 16 bits, with neighbours along a product's depth in pairs (common/pairs.h).
// Nothing here may be called unless kHasPairs<T>.
#pragma once

#include "training/cpu/matrix.h"

namespace dimkrum::training {

template <class T>
class Paired {
 public:
  // For round_rows() on a matrix of this many columns.
  static Paired by_rows(int64_t columns) { return Paired(ceil_div<int64_t>(columns, 2)); }
  // For round_columns() or transpose_from(), with this many columns in the result.
  static Paired by_columns(int64_t columns) { return Paired(columns); }

  const View<T>& pairs() const { return pairs_; }
  // What the integer 1 stands for, in each row or column that was rounded.
  const T* units() const { return units_.data(); }

  void round_rows(View<T> from) {
    pairs_.set_rows(from.rows);
    make_units(from.rows);
    if constexpr (kHasPairs<T>) {
      if constexpr (kPairsAreIntegers) measure_rows(from);
      for (int64_t row = 0; row < from.rows; ++row) {
        const T *values = from[row], scale = units_[row] > 0 ? 1 / units_[row] : 1;
        T* pairs = pairs_[row];
        for (int64_t column = 0; column < from.columns; column += 2 * kLanes<T>) {
          const Vec<T> second = column + kLanes<T> < from.columns ? load(values + column + kLanes<T>) : Vec<T>{};
          store(pairs + column / 2, pair_neighbours(load(values + column) * scale, second * scale));
        }
      }
    }
  }

  void round_columns(View<T> from) {
    pairs_.set_rows(ceil_div<int64_t>(from.rows, 2));
    make_units(from.columns);
    if constexpr (kHasPairs<T>) {
      for_each_panel<kColumnVectors>(from, [&, to = pairs()](int64_t first, auto vectors) {
        round_panel<decltype(vectors)::value>(from, to, first);
      });
    }
  }

  void transpose_from(const Paired& rows) {
    pairs_.set_rows(rows.pairs_.columns);
    units_ = rows.units_;
    transpose(rows.pairs(), pairs());
  }

 private:
  static constexpr int kColumnVectors = 8;

  explicit Paired(int64_t columns) : pairs_(0, columns) {}

  void make_units(int64_t count) { units_.assign(ceil_div<int64_t>(count, kLanes<T>) * kLanes<T>, 0); }

  // A row that is not finite has no finite unit, and so neither have its products.
  void measure_rows(View<T> from) {
    for (int64_t first = 0; first < from.rows; first += kLanes<T>) {
      Vec<T> squares[kLanes<T>] = {};
      for (int64_t column = 0; column < from.columns; column += kLanes<T>) {
        unrolled<kLanes<T>>([&](int i) DIMKRUM_INLINE_LAMBDA {
          const Vec<T> values = load(from[min_of(first + i, from.rows - 1)] + column);
          squares[i] += values * values;
        });
      }
      for (int64_t row = first; row < min_of<int64_t>(first + kLanes<T>, from.rows); ++row) {
        T total = 0;
        for (int lane = 0; lane < kLanes<T>; ++lane) total += squares[row - first][lane];
        units_[row] = std::sqrt(total) / kIntegerNorm;
      }
    }
  }

  template <int Vectors>
  void round_panel(View<T> from, View<T> to, int64_t first) {
    const auto values = [&](int64_t row, int i) DIMKRUM_INLINE_LAMBDA {
      return load(from[row] + first + i * kLanes<T>);
    };
    Vec<T> squares[Vectors] = {}, scales[Vectors];
    for (int64_t row = 0; kPairsAreIntegers && row < from.rows; ++row)
      unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA { squares[i] += values(row, i) * values(row, i); });
    unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
      const Vec<T> units = square_root(squares[i]) / kIntegerNorm;
      store(units_.data() + first + i * kLanes<T>, units);
      scales[i] = units > 0 ? 1 / units : broadcast(T{1});
    });
    for (int64_t row = 0; row < from.rows; row += 2) {
      unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
        const Vec<T> second = row + 1 < from.rows ? values(row + 1, i) : Vec<T>{};
        store(to[row / 2] + first + i * kLanes<T>, pair_lanes(values(row, i) * scales[i], second * scales[i]));
      });
    }
  }

  Matrix<T> pairs_;
  std::vector<T> units_;
};

// As multiply() in matrix.h. `out` has the product's rows from `first_row` on.
template <bool TransposeA = false, class T>
void multiply(const Paired<T>& a, const Paired<T>& b, const View<T>& out, View<T> start = {}, int64_t first_row = 0) {
  if constexpr (kHasPairs<T>) {
    View<T> left = a.pairs();
    left.data += first_row * (TransposeA ? 1 : left.stride);
    multiply<TransposeA, true>(left, b.pairs(), out, start, {a.units() + first_row, b.units()});
  }
}

// The right-hand side of products with the transpose of a matrix.
template <class T>
class PairedTranspose {
 public:
  PairedTranspose(int64_t most_rows, int64_t columns)
      : rows_(Paired<T>::by_rows(columns)), transposed_(Paired<T>::by_columns(most_rows)) {}

  const Paired<T>& paired() const { return transposed_; }

  void round(const View<T>& from) {
    rows_.round_rows(from);
    transposed_.transpose_from(rows_);
  }

 private:
  Paired<T> rows_, transposed_;
};

}  // namespace dimkrum::training
