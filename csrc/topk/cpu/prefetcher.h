// Fetches the next stretch of many rows a line at a time, between pieces of arithmetic: bursts of four lines were a
// tenth slower. Each step takes the whole stretch of a few rows, since memory is slow to serve a little of each.
#pragma once

#include "common/simd.h"

namespace dimkrum::topk {

// A loop works on a copy, which stays in registers.
struct Prefetcher {
  static constexpr unsigned kStretchBytes = 1024, kLinesPerRow = kStretchBytes / simd::kLineBytes;
  const uintptr_t* stretches;  // an address in the first line of each row's
  unsigned line, last_line;

  DIMKRUM_INLINE void take_turn() {
    if (line == last_line) return;
    const uintptr_t address = stretches[line / kLinesPerRow] + line % kLinesPerRow * simd::kLineBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 0);
    asm volatile("");  // or GCC may delete the loop below
    ++line;
  }

  DIMKRUM_INLINE void finish() {
    while (line != last_line) take_turn();
  }
};

}  // namespace dimkrum::topk
