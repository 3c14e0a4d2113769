// Products in bfloat16, two to a lane, summed in float32. A lane of a `Vec<float>` holds a pair of operands.
//
// The instructions are written as assembly, so that the AVX-512 module needs no second build and the compiler
// cannot use them anywhere that has_fast_bfloat16() does not guard.
#pragma once

#include "training/cpu/vector_math.h"

namespace dimkrum::training {

#if defined(__AVX512F__)
template <class T>
constexpr bool kHasPairs = std::is_same_v<T, float>;

// Intel's processors take longer over the instruction than over the two multiply-adds that it replaces.
inline bool has_fast_bfloat16() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

// Neighbouring values become a pair: those of `first` in the lower lanes, and those of `second` in the upper.
DIMKRUM_INLINE Vec<float> round_to_pairs(Vec<float> first, Vec<float> second) {
  Vec<float> pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "vm"(first), "v"(second));
  return pairs;
}

DIMKRUM_INLINE Vec<float> add_pair_products(Vec<float> sum, Vec<float> left, Vec<float> right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}
#else
template <class T>
constexpr bool kHasPairs = false;

inline bool has_fast_bfloat16() { return false; }

// Declared for the branches that kHasPairs discards.
Vec<float> round_to_pairs(Vec<float>, Vec<float>);
Vec<float> add_pair_products(Vec<float>, Vec<float>, Vec<float>);
#endif

}  // namespace dimkrum::training
