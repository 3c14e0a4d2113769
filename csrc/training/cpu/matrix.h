// Matrices whose rows are padded with zeros to whole vectors, and their product and transpose.
//
// The products are small and their operands change at every step, so a BLAS would spend much of its time
// repacking them. These read the padded rows as they lie.
#pragma once

#include <algorithm>
#include <vector>

#include "common/transpose.h"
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
    const size_t lines = ceil_div(rows * this->stride * int64_t(sizeof(T)), int64_t(sizeof(Line)));
    if (lines > storage_.size()) storage_.resize(lines);
    this->data = reinterpret_cast<T*>(storage_.data());
    this->rows = rows;
  }

 private:
  struct alignas(simd::kLineBytes) Line {
    T values[simd::kLineBytes / sizeof(T)];
  };
  std::vector<Line> storage_;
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

// What the integer 1 stands for, in the operands of each row and each column of a product of pairs.
template <class T>
struct Units {
  const T *of_rows = nullptr, *of_columns = nullptr;
};

template <int Rows, int Vectors, bool TransposeA, bool InPairs, class T>
__attribute__((noinline)) void multiply_tile(const T* a, int64_t a_stride, const T* b, int64_t b_stride, int64_t depth,
                                             const T* start, int64_t start_stride, T* out, int64_t out_stride,
                                             Units<T> units) {
  constexpr bool kInIntegers = InPairs && kPairsAreIntegers;
  const auto starting = [&](int i) DIMKRUM_INLINE_LAMBDA {
    return start ? load(start + i / Vectors * start_stride + i % Vectors * kLanes<T>) : Vec<T>{};
  };
  Vec<T> sums[Rows][Vectors];
  unrolled<Rows * Vectors>(
      [&](int i) DIMKRUM_INLINE_LAMBDA { sums[i / Vectors][i % Vectors] = kInIntegers ? Vec<T>{} : starting(i); });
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
    Vec<T> sum = sums[i / Vectors][i % Vectors];
    if constexpr (kInIntegers) {
      sum = __builtin_convertvector(Vec<int32_t>(sum), Vec<T>) * load(units.of_columns + i % Vectors * kLanes<T>);
      sum = sum * units.of_rows[i / Vectors] + starting(i);
    }
    store(out + i / Vectors * out_stride + i % Vectors * kLanes<T>, sum);
  });
}

// out = start + a b, or start + transpose(a) b. `start` may be empty, `out` itself, or one row with stride 0.
// InPairs and `units` are for paired.h.
template <bool TransposeA = false, bool InPairs = false, class T>
void multiply(const View<T>& a, const View<T>& b, const View<T>& out, View<T> start = {}, Units<T> units = {}) {
  const int64_t depth = TransposeA ? a.rows : a.columns;
  int64_t k = 0;
  do {
    const int64_t block = min_of(kDepthBlock, depth - k);
    for_each_panel<kTileVectors>(out, [&](int64_t column, auto vectors) {
      for (int64_t row = 0; row < out.rows; row += kTileRows) {
        with_constant<kTileRows>(out.rows - row, [&](auto rows) {
          multiply_tile<decltype(rows)::value, decltype(vectors)::value, TransposeA, InPairs, T>(
              TransposeA ? a[k] + row : a[row] + k, a.stride, b[k] + column, b.stride, block,
              start.data ? start[row] + column : nullptr, start.stride, out[row] + column, out.stride,
              InPairs ? Units<T>{units.of_rows + row, units.of_columns + column} : units);
        });
      }
    });
    start = out;
    k += block;
  } while (k < depth);
}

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
