// What lets one header serve both the CPU and the CUDA kernels.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DIMKRUM_INLINE __host__ __device__ __forceinline__
#else
#define DIMKRUM_INLINE inline __attribute__((always_inline))
#endif

namespace dimkrum {

template <class To, class From>
DIMKRUM_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DIMKRUM_INLINE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

// These also work lane by lane on SIMD vectors.
template <class T>
DIMKRUM_INLINE constexpr T min_of(T a, T b) { return a < b ? a : b; }
template <class T>
DIMKRUM_INLINE constexpr T max_of(T a, T b) { return a > b ? a : b; }

}  // namespace dimkrum
