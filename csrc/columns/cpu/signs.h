// Signs as integers, lane by lane. They come from comparisons, so no difference can overflow or underflow.
#pragma once

#include "columns/cpu/vectors.h"

namespace dimkrum::columns {

template <class Work>
using Integer = std::conditional_t<sizeof(Work) == 8, int64_t, int32_t>;
template <class Work>
using Integers = Vec<Integer<Work>>;

// -1, 0 or 1: the sign of values - origin. A comparison that holds is -1.
template <class V>
DIMKRUM_INLINE auto sign_about(V values, V origin) { return (values < origin) - (values > origin); }

// The sum of the signs of `n` vectors that are `stride` apart.
template <class Work>
DIMKRUM_INLINE Integers<Work> sum_signs(const Vec<Work>* values, int64_t stride, int64_t n, Vec<Work> origin) {
  Integers<Work> sum = {};
  for (int64_t row = 0; row < n; ++row) sum += sign_about(values[row * stride], origin);
  return sum;
}

}  // namespace dimkrum::columns
