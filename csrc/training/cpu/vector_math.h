// Lane-by-lane functions, and a loop over arrays of any length.
#pragma once

#include <cmath>
#include <utility>

#include "common/pairs.h"

namespace dimkrum::training {

using simd::add_pair_products, simd::broadcast, simd::pair_lanes, simd::pair_neighbours, simd::square_root;
using simd::has_fast_pairs, simd::kHasPairs, simd::kIntegerNorm, simd::kLanes, simd::kPairsAreIntegers, simd::Vec;

template <class T>
DIMKRUM_INLINE Vec<T> load(const T* from) {
  return simd::load_bytes<Vec<T>>(from);
}

template <class T>
DIMKRUM_INLINE void store(T* to, Vec<T> vector) {
  simd::store_bytes(to, vector);
}

// Calls visit(integral_constant<count>) for a run-time count in [1, Max].
template <int Max, class Visit>
DIMKRUM_INLINE void with_constant(int64_t count, Visit visit) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, visit);
  }
  visit(std::integral_constant<int, Max>{});
}

// The same vector-sized piece of several arrays.
template <class T>
struct WholePiece {
  int64_t offset;
  DIMKRUM_INLINE Vec<T> load(const T* array) const { return training::load(array + offset); }
  DIMKRUM_INLINE void store(T* array, Vec<T> vector) const { training::store(array + offset, vector); }
};

template <class T>
struct LastPiece {
  int64_t offset, count;
#if defined(__AVX512BW__)
  DIMKRUM_INLINE __mmask64 bytes() const { return (uint64_t{1} << count * sizeof(T)) - 1; }
  DIMKRUM_INLINE Vec<T> load(const T* array) const { return Vec<T>(_mm512_maskz_loadu_epi8(bytes(), array + offset)); }
  DIMKRUM_INLINE void store(T* array, Vec<T> vector) const {
    _mm512_mask_storeu_epi8(array + offset, bytes(), __m512i(vector));
  }
#else
  DIMKRUM_INLINE Vec<T> load(const T* array) const { return simd::load_first<T>(array + offset, count); }
  DIMKRUM_INLINE void store(T* array, Vec<T> vector) const { memcpy(array + offset, &vector, count * sizeof(T)); }
#endif
};

template <class T, class Visit>
DIMKRUM_INLINE void for_each_piece(int64_t size, Visit visit) {
  int64_t offset = 0;
  for (; offset + kLanes<T> <= size; offset += kLanes<T>) visit(WholePiece<T>{offset});
  if (offset < size) visit(LastPiece<T>{offset, size - offset});
}

template <class T>
DIMKRUM_INLINE void add(T* total, const T* values, int64_t size) {
  for_each_piece<T>(
      size, [&](auto piece) DIMKRUM_INLINE_LAMBDA { piece.store(total, piece.load(total) + piece.load(values)); });
}

DIMKRUM_INLINE Vec<double> exponential(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

// 2^n * e^r with |r| <= ln(2) / 2, by Taylor's series. Saturates outside [-87, 87], and keeps NaN.
DIMKRUM_INLINE Vec<float> exponential(Vec<float> x) {
  x = min_of(broadcast(87.f), max_of(broadcast(-87.f), x));
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the lowest bits of the sum
  const Vec<float> shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec<float> r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec<float> series = broadcast(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  return series * Vec<float>(Vec<uint32_t>(shifted) << 23);
}

template <class V>
DIMKRUM_INLINE V sigmoid(V x) {
  return 1 / (1 + exponential(-x));
}

template <class V>
DIMKRUM_INLINE V hyperbolic_tangent(V x) {
  return 2 * sigmoid(x + x) - 1;
}

// Decaying momentum passes through the subnormal range, where x86 arithmetic can be 100 times slower.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace dimkrum::training
