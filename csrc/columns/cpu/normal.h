// Standard normal draws that depend only on a seed and a column: Philox4x32-10, then Box-Muller.
// standard_normal() in dimkrum/ops/columns/reference.py defines them.
#pragma once

#include "columns/cpu/vectors.h"

namespace dimkrum::columns {

constexpr int kDrawGroup = 128;  // columns that share 32 counters

namespace normal {

using Words = Vec<uint32_t>;
using Ints = Vec<int32_t>;
using Floats = Vec<float>;
using Pairs = Vec<uint64_t>;

// The 64-bit products of the lanes' low words with `factor`.
DIMKRUM_INLINE Pairs multiply_low(Pairs words, uint32_t factor) {
#if defined(__AVX512F__)
  return Pairs(_mm512_maskz_mul_epu32(0xff, __m512i(words), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
  return Pairs(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(factor)));
#elif defined(__SSE2__)
  return Pairs(_mm_mul_epu32(__m128i(words), _mm_set1_epi64x(factor)));
#else
  return (words & 0xffffffff) * factor;
#endif
}

// One counter in each lane. Only the low word of a lane counts; the high word is never cleared.
struct Philox {
  Pairs a, b, c = {}, d = {};

  DIMKRUM_INLINE explicit Philox(Pairs counters) : a(counters), b(counters >> 32) {}

  DIMKRUM_INLINE void round(uint64_t low_key, uint64_t high_key) {
    const Pairs first = multiply_low(a, 0xD2511F53), second = multiply_low(c, 0xCD9E8D57);
    a = second >> 32 ^ b ^ low_key, b = second;
    c = first >> 32 ^ d ^ high_key, d = first;
  }
};

DIMKRUM_INLINE Words interleave(Pairs even, Pairs odd) { return Words((even & 0xffffffff) | odd << 32); }

// sqrt(-2 ln u), for u in (0, 1].
DIMKRUM_INLINE Floats radius(Words random) {
  const Ints bits = Ints(__builtin_convertvector(Ints(random >> 1 | 1), Floats));
  const Ints exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa from sqrt(1/2) to sqrt(2)
  const Floats mantissa = Floats(bits - (exponent << 23));
  const Floats s = (mantissa - 1) / (mantissa + 1), s2 = s * s;
  const Floats half_log = s * (1 + s2 * (1.f / 3 + s2 * (1.f / 5 + s2 * (1.f / 7 + s2 * (1.f / 9)))));
  return square_root(__builtin_convertvector(31 - exponent, Floats) * 1.38629436f - 4 * half_log);
}

// The cosine of phase / 2^32 turns, as Taylor's series for the sine of the complementary angle.
DIMKRUM_INLINE Floats cosine(Words phase) {
  const Floats x = 1.57079633f - absolute(__builtin_convertvector(Ints(phase), Floats)) * (3.14159265f * 0x1p-31f);
  const Floats x2 = x * x;
  return x *
         (1 + x2 * (-1.f / 6 + x2 * (1.f / 120 + x2 * (-1.f / 5040 + x2 * (1.f / 362880 - x2 * (1.f / 39916800))))));
}

}  // namespace normal

// Draws whole groups into `buffer` until columns [first, first + count) are covered, and returns the draw
// of `first`. The buffer holds count + 2 * kDrawGroup values. It calls meanwhile() every few cycles.
template <class Meanwhile>
const float* draw_normal(uint64_t seed, int64_t first, int64_t count, float* buffer, Meanwhile&& meanwhile) {
  using namespace normal;
  constexpr int kCounters = kDrawGroup / 4;
  Pairs evens;
  for (int lane = 0; lane < kLanes<uint64_t>; ++lane) evens[lane] = 2 * lane;
  const int64_t num_groups = ceil_div<int64_t>(first + count, kDrawGroup) - first / kDrawGroup;
  float* const end = buffer + num_groups * kDrawGroup;
  // The random words are stored where their draws will be. Each stage is a loop of its own, since a processor
  // overlaps short chains of operations far better than one long chain.
  uint64_t counter = first / kDrawGroup * kCounters;
  for (float* group = buffer; group < end; group += kDrawGroup)
    for (float* words = group; words < group + kCounters; words += kLanes<float>, counter += kLanes<float>) {
      Philox even(evens + counter), odd(evens + counter + 1);
#pragma GCC unroll 10
      for (uint64_t round = 0; round < 10; ++round) {
        const uint64_t low_key = seed + round * 0x9E3779B9, high_key = (seed >> 32) + round * 0xBB67AE85;
        even.round(low_key, high_key);
        odd.round(low_key, high_key);
        if (round % 2) meanwhile();
      }
      simd::store_bytes(words, interleave(even.a, odd.a));
      simd::store_bytes(words + kCounters, interleave(even.b, odd.b));
      simd::store_bytes(words + 2 * kCounters, interleave(even.c, odd.c));
      simd::store_bytes(words + 3 * kCounters, interleave(even.d, odd.d));
    }
  const auto for_each_couple = [&](auto visit) DIMKRUM_INLINE_LAMBDA {
    for (float* half = buffer; half < end; half += 2 * kCounters)
      unrolled<kCounters / kLanes<float>>([&](int v) DIMKRUM_INLINE_LAMBDA {
        visit(half + v * kLanes<float>), meanwhile();
      });
  };
  for_each_couple([](float* at) DIMKRUM_INLINE_LAMBDA { simd::store_bytes(at, radius(simd::load_bytes<Words>(at))); });
  for_each_couple([](float* at) DIMKRUM_INLINE_LAMBDA {
    const Floats length = simd::load_bytes<Floats>(at);
    const Words phase = simd::load_bytes<Words>(at + kCounters);
    simd::store_bytes(at, length * cosine(phase));
    simd::store_bytes(at + kCounters, length * cosine(phase - (1u << 30)));
  });
  return buffer + first % kDrawGroup;
}

}  // namespace dimkrum::columns
