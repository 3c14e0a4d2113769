// Vectors of the width that this file is compiled for. Arithmetic is the compiler's vector extension;
// intrinsics appear only where that gives poor code.
#pragma once

#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common/block.h"

#define DIMKRUM_INLINE_LAMBDA __attribute__((always_inline))

namespace dimkrum {

// Calls visit(0), ..., visit(Count - 1), unrolled, so that arrays of vectors stay in registers.
template <int Count, class Visit>
DIMKRUM_INLINE void unrolled(Visit visit) {
#pragma GCC unroll 32
  for (int i = 0; i < Count; ++i) visit(i);
}

}  // namespace dimkrum

namespace dimkrum::simd {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kLineBytes = 64;  // of the cache
// AVX-512 compares into a bit for each lane, and can skip lanes for free. The others compare into a vector.
constexpr bool kHasMasks = kBytes == 64;

template <class T>
constexpr int kLanes = kBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

template <class V>
DIMKRUM_INLINE V load_bytes(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
DIMKRUM_INLINE void store_bytes(void* to, V vector) { memcpy(to, &vector, sizeof vector); }

template <int Lanes>
DIMKRUM_INLINE Vec<uint32_t, Lanes> load_widened_bits(const void* from) {
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return Vec<uint32_t, 16>(_mm512_maskz_cvtepu16_epi32(0xffff, load_bytes<__m256i>(from)));
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 8) return Vec<uint32_t, 8>(_mm256_cvtepu16_epi32(load_bytes<__m128i>(from)));
  if constexpr (Lanes == 4) return Vec<uint32_t, 4>(_mm_cvtepu16_epi32(_mm_cvtsi64_si128(load_bytes<int64_t>(from))));
#endif
  return __builtin_convertvector(load_bytes<Vec<uint16_t, Lanes>>(from), Vec<uint32_t, Lanes>);
}

template <int Lanes>
DIMKRUM_INLINE Vec<float, Lanes> load_exact(const float* from) { return load_bytes<Vec<float, Lanes>>(from); }

template <int Lanes>
DIMKRUM_INLINE Vec<double, Lanes> load_exact(const double* from) { return load_bytes<Vec<double, Lanes>>(from); }

template <int Lanes>
DIMKRUM_INLINE Vec<float, Lanes> load_exact(const BFloat16* from) {
  return Vec<float, Lanes>(load_widened_bits<Lanes>(from) << 16);
}

template <int Lanes>
DIMKRUM_INLINE Vec<float, Lanes> load_exact(const Float16* from) {
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(from));
#endif
#if defined(__F16C__)
  if constexpr (Lanes == 8) return _mm256_cvtph_ps(load_bytes<__m128i>(from));
  if constexpr (Lanes == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(load_bytes<int64_t>(from)));
#endif
  using Bits = Vec<uint32_t, Lanes>;
  using Floats = Vec<float, Lanes>;
  const Bits bits = load_widened_bits<Lanes>(from), magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);  // moves the exponent's bias from 15 to 127
  const Bits subnormal = Bits(__builtin_convertvector(Vec<int32_t, Lanes>(magnitude), Floats) * 0x1p-24f);
  const Bits widened = magnitude >= 0x7c00 ? normal | 0x7f800000 : magnitude < 0x400 ? subnormal : normal;
  return Floats(widened | (bits & 0x8000) << 16);
}

// One vector of Work (float or double) from unaligned values of any stored type.
template <class Work, class Stored>
DIMKRUM_INLINE Vec<Work> load(const Stored* from) {
  // GCC widens floats half a vector at a time, in three times the instructions.
  [[maybe_unused]] constexpr bool kWidens = sizeof(Work) == 8 && sizeof(Stored) < 8;
#if defined(__AVX512F__)
  if constexpr (kWidens) return _mm512_maskz_cvtps_pd(0xff, load_exact<8>(from));
#elif defined(__AVX2__)
  if constexpr (kWidens) return _mm256_cvtps_pd(load_exact<4>(from));
#endif
  return __builtin_convertvector(load_exact<kLanes<Work>>(from), Vec<Work>);
}

// The same for up to `count` values. The other lanes are zero, and their memory is not touched.
template <class Work, class Stored>
DIMKRUM_INLINE Vec<Work> load_first(const Stored* from, int64_t count) {
  if (count >= kLanes<Work>) return load<Work>(from);
  Stored padded[kLanes<Work>] = {};
  memcpy(padded, from, count * sizeof(Stored));
  return load<Work>(padded);
}

template <class Work, class Stored>
DIMKRUM_INLINE Work load_one(const Stored* from) { return load_exact<1>(from)[0]; }

template <class V>
DIMKRUM_INLINE V square_root(V values) {
  constexpr bool kWide = sizeof(values[0]) == 8;
#if defined(__AVX512F__)
  if constexpr (kWide) return _mm512_maskz_sqrt_pd(0xff, values);
  else return _mm512_maskz_sqrt_ps(0xffff, values);
#elif defined(__AVX2__)
  if constexpr (kWide) return _mm256_sqrt_pd(values);
  else return _mm256_sqrt_ps(values);
#else
  for (int lane = 0; lane < (kWide ? 2 : 4); ++lane) values[lane] = __builtin_sqrt(values[lane]);
  return values;
#endif
}

// Adds `amount` to the lanes where the comparison `mask` holds.
template <class V, class Amount, class Mask>
DIMKRUM_INLINE void add_where(Mask mask, V& total, Amount amount) {
  if constexpr (kHasMasks) total = mask ? total + amount : total;
  else total += V(mask) & amount;
}

// The position of the lowest set bit. With none set, it is 63 or 64.
DIMKRUM_INLINE size_t lowest_bit(uint64_t bits) {
#if defined(__BMI__)
  return _tzcnt_u64(bits);
#else
  return __builtin_ctzll(bits | uint64_t{1} << 63);
#endif
}

// Bit i is set where lane i of the comparison `mask` holds. Slow with kHasMasks.
template <class Mask>
DIMKRUM_INLINE uint32_t bits_of(Mask mask) {
  [[maybe_unused]] constexpr bool kWide = sizeof(mask[0]) == 8;
#if defined(__AVX2__) && !defined(__AVX512F__)
  return kWide ? _mm256_movemask_pd(__m256d(mask)) : _mm256_movemask_ps(__m256(mask));
#elif defined(__SSE2__) && !defined(__AVX2__)
  return kWide ? _mm_movemask_pd(__m128d(mask)) : _mm_movemask_ps(__m128(mask));
#else
  uint32_t bits = 0;
  for (size_t lane = 0; lane < sizeof mask / sizeof mask[0]; ++lane) bits |= uint32_t(mask[lane] & 1) << lane;
  return bits;
#endif
}

// Bit i is set where lane i of the integer vector `a` exceeds that of `b`, as signed numbers.
template <class V>
DIMKRUM_INLINE uint32_t greater_bits(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(a[0]) == 8) return _mm512_cmpgt_epi64_mask(__m512i(a), __m512i(b));
  else return _mm512_cmpgt_epi32_mask(__m512i(a), __m512i(b));
#else
  return bits_of(a > b);
#endif
}

// Bit i is set unless lane i of the floating-point vector `a` is less than that of `b`; so it is for NaN.
template <class V>
DIMKRUM_INLINE uint32_t not_less_bits(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(a[0]) == 8) return _mm512_cmp_pd_mask(a, b, _CMP_NLT_UQ);
  else return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ);
#else
  return bits_of(a < b) ^ ((1u << sizeof a / sizeof a[0]) - 1);
#endif
}

// Bit i is set where lane i of the integer vector `keys` lies strictly between those of `low` and `high`.
template <class V>
DIMKRUM_INLINE uint32_t between_bits(V keys, V low, V high) {
  if constexpr (kHasMasks) return greater_bits(keys, low) & greater_bits(high, keys);
  else return bits_of((keys > low) & (high > keys));
}

// Lane i is lane Index[i] of `a` and `b` laid end to end.
template <size_t... Index, class V>
DIMKRUM_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Index...});
#endif
}

#if defined(__AVX512F__)
// Lane i is lane index[i], modulo their number, of the floating-point vectors `a` and `b` laid end to end.
template <class V, class Index>
DIMKRUM_INLINE V pick(V a, V b, Index index) {
  if constexpr (sizeof(a[0]) == 8) return _mm512_permutex2var_pd(a, __m512i(index), b);
  else return _mm512_permutex2var_ps(a, __m512i(index), b);
}
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each mask of kLanes<T> bits, the 32-bit words of its lanes in order.
template <class T>
struct CompressOrders {
  alignas(kBytes) int32_t of_mask[1 << kLanes<T>][8] = {};
  constexpr CompressOrders() {
    for (int mask = 0; mask < 1 << kLanes<T>; ++mask)
      for (int word = 0, count = 0; word < 8; ++word)
        if (mask >> (word * 4 / sizeof(T)) & 1) of_mask[mask][count++] = word;
  }
};
#endif

// Appends the lanes named in `bits` at `to`, which has room for a whole vector, and returns their number.
template <class T, class V>
DIMKRUM_INLINE int compress(T* to, V vector, uint32_t bits) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 8) store_bytes(to, _mm512_maskz_compress_epi64(bits, __m512i(vector)));
  else store_bytes(to, _mm512_maskz_compress_epi32(bits, __m512i(vector)));
  return __builtin_popcount(bits);
#elif defined(__AVX2__)
  static constexpr CompressOrders<T> kOrders;
  store_bytes(to, _mm256_permutevar8x32_epi32(__m256i(vector), load_bytes<__m256i>(kOrders.of_mask[bits])));
  return __builtin_popcount(bits);
#else
  int count = 0;
  for (; bits; bits &= bits - 1) to[count++] = vector[__builtin_ctz(bits)];
  return count;
#endif
}

}  // namespace dimkrum::simd
