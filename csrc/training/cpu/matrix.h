// Matrices whose rows are padded with zeros to whole vectors, and their product and transpose.
//
// The products are small and their operands change at every step, so a BLAS would spend much of its time
// repacking them. These read the padded rows as they lie.
#pragma once

#include <algorithm>
#include <vector>

#include "common/transpose.h"
#include "training/cpu/pairs.h"
#include "training/cpu/vector_math.h"

namespace dimkrum::training {

template <class T>
struct View {
  T* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  int64_t vectors_per_row() const { return ceil_div<int64_t>(columns, kLanes<T>); }
  View slice(int64_t first_row, int64_t count) const { return {(*this)[first_row], count, columns, stride}; }
  void zero() const { std::fill_n(data, rows * stride, T{0}); }
};

template <class T>
class Matrix : public View<T> {
 public:
  Matrix() = default;
  Matrix(int64_t rows, int64_t columns) {
    this->columns = columns;
    // An odd number of vectors spreads a column over all cache sets.
    this->stride = (this->vectors_per_row() | 1) * kLanes<T>;
    set_rows(rows);
  }
  Matrix(Matrix&&) = default;
  Matrix& operator=(Matrix&&) = default;

  // What the rows hold afterwards is unspecified, except for their padding.
  void set_rows(int64_t rows) {
    const size_t vectors = rows * this->stride / kLanes<T>;
    if (vectors > storage_.size()) storage_.resize(vectors);
    this->data = reinterpret_cast<T*>(storage_.data());
    this->rows = rows;
  }

 private:
  struct alignas(simd::kBytes) Aligned {
    T lanes[kLanes<T>];
  };
  std::vector<Aligned> storage_;
};

// A tile's sums fill the registers: 24 of AVX-512's 32, or 12 of 16.
constexpr int kTileRows = 6, kTileVectors = simd::kBytes == 64 ? 4 : 2;
constexpr int64_t kDepthBlock = 320;

// Calls visit(first column, integral_constant<vectors>) for panels that are at most Vectors wide.
template <int Vectors, class T, class Visit>
DIMKRUM_INLINE void for_each_panel(const View<T>& matrix, Visit visit) {
  for (int64_t done = 0, total = matrix.vectors_per_row(); done < total; done += Vectors) {
    with_constant<Vectors>(total - done, [&](auto vectors) DIMKRUM_INLINE_LAMBDA { visit(done * kLanes<T>, vectors); });
  }
}

template <int Rows, int Vectors, bool TransposeA, bool InPairs, class T>
__attribute__((noinline)) void multiply_tile(const T* a, int64_t a_stride, const T* b, int64_t b_stride, int64_t depth,
                                             const T* start, int64_t start_stride, T* out, int64_t out_stride) {
  Vec<T> sums[Rows][Vectors];
  unrolled<Rows * Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
    sums[i / Vectors][i % Vectors] =
        start ? load(start + i / Vectors * start_stride + i % Vectors * kLanes<T>) : Vec<T>{};
  });
  for (int64_t k = 0; k < depth; ++k, b += b_stride, a += TransposeA ? a_stride : 1) {
    Vec<T> right[Vectors];
    unrolled<Vectors>([&](int j) DIMKRUM_INLINE_LAMBDA { right[j] = load(b + j * kLanes<T>); });
    unrolled<Rows>([&](int i) DIMKRUM_INLINE_LAMBDA {
      const Vec<T> left = broadcast(a[TransposeA ? i : i * a_stride]);
      unrolled<Vectors>([&](int j) DIMKRUM_INLINE_LAMBDA {
        if constexpr (InPairs) sums[i][j] = add_pair_products(sums[i][j], left, right[j]);
        else sums[i][j] += left * right[j];
      });
    });
  }
  unrolled<Rows * Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
    store(out + i / Vectors * out_stride + i % Vectors * kLanes<T>, sums[i / Vectors][i % Vectors]);
  });
}

// out = start + a b, or start + transpose(a) b. `start` may be empty, `out` itself, or one row with stride 0.
// With InPairs, `a` and the transpose of `b` are PairedRows, and `out` awaits their restore_scale().
template <bool TransposeA = false, bool InPairs = false, class T>
void multiply(const View<T>& a, const View<T>& b, const View<T>& out, View<T> start = {}) {
  const int64_t depth = TransposeA ? a.rows : a.columns;
  int64_t k = 0;
  do {
    const int64_t block = min_of(kDepthBlock, depth - k);
    for_each_panel<kTileVectors>(out, [&](int64_t column, auto vectors) {
      for (int64_t row = 0; row < out.rows; row += kTileRows) {
        with_constant<kTileRows>(out.rows - row, [&](auto rows) {
          multiply_tile<decltype(rows)::value, decltype(vectors)::value, TransposeA, InPairs, T>(
              TransposeA ? a[k] + row : a[row] + k, a.stride, b[k] + column, b.stride, block,
              start.data ? start[row] + column : nullptr, start.stride, out[row] + column, out.stride);
        });
      }
    });
    start = out;
    k += block;
  } while (k < depth);
}

// Rows rounded to 16 bits, which halves the columns.
template <class T>
class PairedRows : public Matrix<T> {
 public:
  explicit PairedRows(int64_t unpaired_columns) : Matrix<T>(0, ceil_div<int64_t>(unpaired_columns, 2)) {}

  void round(const View<T>& from) {
    this->set_rows(from.rows);
    if constexpr (kPairsAreIntegers) measure_units(from);
    for (int64_t row = 0; row < from.rows; ++row) {
      const T *values = from[row], scale = kPairsAreIntegers && units_[row] > 0 ? 1 / units_[row] : 1;
      T* pairs = (*this)[row];
      for (int64_t column = 0, columns = from.columns; column < columns; column += 2 * kLanes<T>) {
        const Vec<T> second = column + kLanes<T> < columns ? load(values + column + kLanes<T>) : Vec<T>{};
        store(pairs + column / 2, round_to_pairs(load(values + column) * scale, second * scale));
      }
    }
  }

  // Turns the sums of products of these rows with those of `others` into ordinary numbers.
  void restore_scale(const PairedRows& others, View<T> sums) const {
    if constexpr (!kPairsAreIntegers) return;
    for (int64_t column = 0; column < sums.columns; column += kLanes<T>) {
      const Vec<T> their_units = load(others.units_.data() + column);
      const T* units = units_.data();
      for (int64_t row = 0; row < sums.rows; ++row) {
        const Vec<T> sum = __builtin_convertvector(Vec<int32_t>(load(sums[row] + column)), Vec<T>);
        store(sums[row] + column, sum * their_units * units[row]);
      }
    }
  }

 private:
  // A row that is not finite has no finite unit, and so neither have its products.
  void measure_units(const View<T>& from) {
    units_.assign(ceil_div<int64_t>(from.rows, kLanes<T>) * kLanes<T>, 0);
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

  std::vector<T> units_;  // by row: what the integer 1 stands for
};

template <class T>
void transpose(View<T> from, View<T> to) {
  constexpr int kColumns = Transpose<T>::kColumns;
  const int64_t whole_rows = from.rows / kLanes<T> * kLanes<T>;
  for (int64_t row = 0; row < whole_rows; row += kLanes<T>) {
    for (int64_t column = 0; column < from.columns; column += kColumns) {
      Vec<T> columns[kColumns];
      Transpose<T>::load(from[row] + column, from.stride, columns);
      unrolled<kColumns>([&](int i) DIMKRUM_INLINE_LAMBDA {
        if (column + i < from.columns) store(to[column + i] + row, columns[i]);
      });
    }
  }
  for (int64_t column = 0; whole_rows < from.rows && column < from.columns; ++column) {
    store(to[column] + whole_rows, Vec<T>{});
    for (int64_t row = whole_rows; row < from.rows; ++row) to[column][row] = from[row][column];
  }
}

}  // namespace dimkrum::training
