#include "columns/cpu/output.h"

#include <cfloat>

namespace dimkrum::columns {
namespace {

constexpr int kWidth = kLanes<double>;
using Floats = Vec<float, kWidth>;
using Bits = Vec<uint32_t, kWidth>;
using Halves = Vec<uint16_t, kWidth>;

DIMKRUM_INLINE Wide clamp(Wide values, double largest) {
  return max_of(min_of(values, Wide{} + largest), Wide{} - largest);
}

DIMKRUM_INLINE Floats narrow(Wide values, double largest) {
  return __builtin_convertvector(clamp(values, largest), Floats);
}

// Drops the lowest bits, rounding to nearest and ties to even.
DIMKRUM_INLINE Bits round_off(Bits bits, int dropped) {
  return (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
}

DIMKRUM_INLINE Wide encode(Wide values, double) { return clamp(values, DBL_MAX); }

DIMKRUM_INLINE Floats encode(Wide values, float) { return narrow(values, FLT_MAX); }

DIMKRUM_INLINE Halves encode(Wide values, BFloat16) {
  return __builtin_convertvector(round_off(Bits(narrow(values, 0x1.fep127)), 16), Halves);
}

DIMKRUM_INLINE Halves encode(Wide values, Float16) {
  const Floats floats = narrow(values, 65504);
#if defined(__AVX512F__)
  return Halves(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return Halves(_mm_cvtsi128_si64(_mm_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)));
#else
  const Bits magnitude = Bits(floats) & 0x7fffffff;
  const Bits normal = round_off(magnitude - (112u << 23), 13);    // moves the exponent's bias from 127 to 15
  const Bits subnormal = Bits(Floats(magnitude) + 0.5f) & 0x7ff;  // floats near 0.5 are 2^-24 apart
  return __builtin_convertvector((magnitude < (113u << 23) ? subnormal : normal) | (Bits(floats) >> 16 & 0x8000),
                                 Halves);
#endif
}

}  // namespace

void write_results(Output out, int64_t offset, const Wide* results, int64_t count) {
  dispatch_dtype(out.dtype, [=](auto stored) {
    auto* to = reinterpret_cast<decltype(stored)*>(out.values) + offset;
    const int64_t whole = count / kWidth;
    for (int64_t index = 0; index < whole; ++index)
      simd::store_bytes(to + index * kWidth, encode(results[index], stored));
    if (const int64_t rest = count % kWidth) {
      const auto last = encode(results[whole], stored);
      memcpy(to + whole * kWidth, &last, rest * sizeof stored);
    }
  });
}

}  // namespace dimkrum::columns
