// Matrices whose rows are padded with zeros to whole vectors, and their product and transpose.
//
// The products are small and their operands change at every step, so a BLAS would spend much of its time
// repacking them. These read the padded rows as they lie.
#pragma once

#include <algorithm>
#include <vector>

#include "training/cpu/bfloat16.h"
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
// With InPairs, `a` and the transpose of `b` come from round_to_pairs().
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

// Rounds to bfloat16, which halves the columns.
template <class T>
void round_to_pairs(const View<T>& from, Matrix<T>& to) {
  to.set_rows(from.rows);
  for (int64_t row = 0; row < from.rows; ++row) {
    for (int64_t column = 0; column < from.columns; column += 2 * kLanes<T>) {
      const Vec<T> second = column + kLanes<T> < from.columns ? load(from[row] + column + kLanes<T>) : Vec<T>{};
      store(to[row] + column / 2, round_to_pairs(load(from[row] + column), second));
    }
  }
}

template <class T>
void transpose(const View<T>& from, const View<T>& to) {
  constexpr int kSide = kLanes<T>;
  constexpr auto kEveryLane = std::make_integer_sequence<int, kSide>{};
  for (int64_t row = 0; row < from.rows; row += kSide) {
    for (int64_t column = 0; column < from.columns; column += kSide) {
      Vec<T> tile[kSide], next[kSide];
      unrolled<kSide>([&](int i) DIMKRUM_INLINE_LAMBDA {
        tile[i] = row + i < from.rows ? load(from[row + i] + column) : Vec<T>{};
      });
      // log2(side) perfect shuffles transpose a square.
      unrolled<__builtin_ctz(kSide)>([&](int) DIMKRUM_INLINE_LAMBDA {
        unrolled<kSide / 2>([&](int i) DIMKRUM_INLINE_LAMBDA {
          next[2 * i] = interleave<0>(tile[i], tile[i + kSide / 2], kEveryLane);
          next[2 * i + 1] = interleave<kSide / 2>(tile[i], tile[i + kSide / 2], kEveryLane);
        });
        unrolled<kSide>([&](int i) DIMKRUM_INLINE_LAMBDA { tile[i] = next[i]; });
      });
      unrolled<kSide>([&](int i) DIMKRUM_INLINE_LAMBDA {
        if (column + i < from.columns) store(to[column + i] + row, tile[i]);
      });
    }
  }
}

}  // namespace dimkrum::training
