// Products of 16-bit operands, which take half the instructions. A lane of a `Vec<float>` holds a pair of them.
//
// AVX-512 has bfloat16, summed in float32. Its instructions are written as assembly, so that the module needs no
// second build and the compiler cannot use them anywhere that has_fast_pairs() does not guard.
// AVX2 has only integers. Each row or column is scaled to a norm of 32,767, so by Cauchy and Schwarz no product of two
// overflows 32 bits. Its error is about 1e-5 of their norms, a tenth of bfloat16's at a depth of 300.
#pragma once

#include "common/simd.h"

namespace dimkrum::simd {

constexpr bool kPairsAreIntegers = kBytes == 32;
constexpr float kIntegerNorm = 32767;

template <class T>
constexpr bool kHasPairs = kBytes >= 32 && std::is_same_v<T, float>;

// By bits, since arithmetic could flush a pair of bfloat16 values that looks like a subnormal.
template <class T>
DIMKRUM_INLINE Vec<T> broadcast(T value) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return Vec<T>(Vec<Bits>{} | bit_cast<Bits>(value));
}

#if defined(__AVX512F__)
// Intel's processors take longer over the instruction than over the two multiply-adds that it replaces.
inline bool has_fast_pairs() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

// Neighbouring values become a pair: those of `first` in the lower lanes, and those of `second` in the upper.
DIMKRUM_INLINE Vec<float> pair_neighbours(Vec<float> first, Vec<float> second) {
  Vec<float> pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "vm"(first), "v"(second));
  return pairs;
}

// Each lane of `first` and that of `second` become a pair.
DIMKRUM_INLINE Vec<float> pair_lanes(Vec<float> first, Vec<float> second) {
  return pair_neighbours(shuffle<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(first, second),
                         shuffle<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>(first, second));
}

DIMKRUM_INLINE Vec<float> add_pair_products(Vec<float> sum, Vec<float> left, Vec<float> right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}
#elif defined(__AVX2__)
inline bool has_fast_pairs() { return true; }

DIMKRUM_INLINE Vec<float> pair_neighbours(Vec<float> first, Vec<float> second) {
  const __m256i by_halves = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  return Vec<float>(_mm256_permute4x64_epi64(by_halves, 0b11'01'10'00));
}

DIMKRUM_INLINE Vec<float> pair_lanes(Vec<float> first, Vec<float> second) {
  const __m256i upper = _mm256_slli_epi32(_mm256_cvtps_epi32(second), 16);
  return Vec<float>(_mm256_blend_epi16(_mm256_cvtps_epi32(first), upper, 0b1010'1010));
}

// The bits of `sum` are an integer too.
// In assembly, since GCC would otherwise take several products ahead of their sums, and spill the sums.
DIMKRUM_INLINE Vec<float> add_pair_products(Vec<float> sum, Vec<float> left, Vec<float> right) {
  Vec<float> products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(left), "x"(right));
  return sum;
}
#else
inline bool has_fast_pairs() { return false; }

// Declared for the branches that kHasPairs discards.
Vec<float> pair_neighbours(Vec<float>, Vec<float>);
Vec<float> pair_lanes(Vec<float>, Vec<float>);
Vec<float> add_pair_products(Vec<float>, Vec<float>, Vec<float>);
#endif

}  // namespace dimkrum::simd
