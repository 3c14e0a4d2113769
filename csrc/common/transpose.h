// Turns rows of columns into columns of rows, 16 bytes of each row at a time, which needs no shuffle across
// the 16-byte pieces of a vector.
#pragma once

#include <utility>

#include "common/simd.h"

namespace dimkrum {

template <class Work>
class Transpose {
  using Values = simd::Vec<Work>;
  static constexpr int kLanes = simd::kLanes<Work>;

 public:
  static constexpr int kColumns = 16 / sizeof(Work);

  // Lane i of columns[c] is rows[i * stride + c].
  DIMKRUM_INLINE static void load(const Work* rows, int64_t stride, Values (&columns)[kColumns]) {
    unrolled<kColumns>([&](int i) DIMKRUM_INLINE_LAMBDA {
      columns[i] = load_pieces(rows + i * stride, kColumns * stride);
    });
    unrolled<kColumns / 2>([&](int) DIMKRUM_INLINE_LAMBDA {
      Values before[kColumns];
      unrolled<kColumns>([&](int i) DIMKRUM_INLINE_LAMBDA { before[i] = columns[i]; });
      unrolled<kColumns / 2>([&](int i) DIMKRUM_INLINE_LAMBDA {
        columns[2 * i] = zip<0>(before[i], before[i + kColumns / 2], std::make_index_sequence<kLanes>());
        columns[2 * i + 1] = zip<kColumns / 2>(before[i], before[i + kColumns / 2], std::make_index_sequence<kLanes>());
      });
    });
  }

 private:
  DIMKRUM_INLINE static Values load_pieces(const Work* from, [[maybe_unused]] int64_t stride) {
#if defined(__AVX2__)
    const auto two = [&](int first) DIMKRUM_INLINE_LAMBDA {
      const auto piece = [&](int i) DIMKRUM_INLINE_LAMBDA { return simd::load_bytes<__m128>(from + i * stride); };
      return _mm256_set_m128(piece(first + 1), piece(first));
    };
#endif
#if defined(__AVX512F__)
    return Values(_mm512_insertf32x8(_mm512_castps256_ps512(two(0)), two(2), 1));
#elif defined(__AVX2__)
    return Values(two(0));
#else
    return simd::load_bytes<Values>(from);
#endif
  }

  // Each piece takes lanes of that piece of `a` and of `b` in turn, from lane kFirst on.
  template <int kFirst, size_t... Lane>
  DIMKRUM_INLINE static Values zip(Values a, Values b, std::index_sequence<Lane...>) {
    return simd::shuffle<(Lane / kColumns * kColumns + kFirst + Lane % kColumns / 2 + Lane % 2 * kLanes)...>(a, b);
  }
};

}  // namespace dimkrum
