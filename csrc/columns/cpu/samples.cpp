// Copies some columns, given in ascending order, to float64. It reads one cache line for each value.
#include "columns/cpu/tasks.h"
#include "columns/cpu/vectors.h"

namespace dimkrum::columns {

void take_columns(Block block, Limits limits, Buffer<const int64_t> columns, int64_t count, Doubles out) {
  constexpr int64_t kAhead = 16;  // values; about as many misses as a core can wait for
  const int64_t *begin = columns.values, *end = begin + count;
  const auto allocate = [](Arena& arena) { return arena.take<char>(1); };  // threads are counted by their scratch
  run_tasks(limits, block.num_clients, allocate, [&](char*, int64_t row) {
    dispatch_dtype(block.dtype, [&](auto stored) {
      double* to = out.values + row * count;
      for (const int64_t* at = begin; at < end;) {
        const int64_t segment = block.find_segment(*at), start = block.segment_start(segment);
        const auto* values = block.values<decltype(stored)>(segment, row);
        for (const int64_t stop = block.segment_stop(segment); at < end && *at < stop; ++at) {
          if (end - at > kAhead) prefetch(uintptr_t(values) + (at[kAhead] - start) * sizeof stored);
          *to++ = simd::load_one<double>(values + (*at - start));
        }
      }
    });
    return true;
  });
}

}  // namespace dimkrum::columns
