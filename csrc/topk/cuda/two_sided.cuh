// The scan for brackets that are closed on both sides.
//
// A warp takes one pair over a range of columns. Pairs share the columns through the caches.
#pragma once

#include "topk/cuda/keys.cuh"

namespace dimkrum::topk {

constexpr int kRangeThreads = 256, kRangeWarps = kRangeThreads / kWarp;
constexpr int kRangeColumns = kWarp * ThreadSum<float>::kMaxTerms;

template <class Work>
__global__ void __launch_bounds__(kRangeThreads)
    scan_two_sided(const __grid_constant__ BlockArgument argument, Job job, int num_pair_groups) {
  using Key = KeyOf<Work>;
  constexpr int kValues = 32 / sizeof(Work), kChunk = kValues * kWarp;
  __shared__ Key staged_by_warp[kRangeWarps][2 * kChunk];
  const int lane = threadIdx.x % kWarp, index = blockIdx.x % num_pair_groups * kRangeWarps + threadIdx.x / kWarp;
  const Block block = argument.unpack();
  admit_next_kernel();
  wait_for_previous_kernel();
  if (index >= job.num_pairs) return;
  Record<Work>& record = job.record<Work>(index);
  if (__any_sync(kAllLanes, __ldcg(&record.nonfinite) != 0)) return;
  const Pair pair = job.pair_at(index);
  const Key low = record.low, high = record.high;
  const int window = window_for<Work>(high, record.largest);

  ThreadSum<Work> quick;
  ExactSum<Work> outside{};  // in local memory
  bool any_outside = false;
  int above = 0, at_high = 0, at_low = 0, num_staged = 0;
  Key* staged = staged_by_warp[threadIdx.x / kWarp];
  const auto flush = [&] {
    const int64_t at = __shfl_sync(kAllLanes, lane ? 0 : add_atomically(record.between, num_staged), 0);
    __syncwarp();
    if (at + num_staged <= job.capacity)
      for (int slot = lane; slot < num_staged; slot += kWarp) job.keys<Work>(index)[at + slot] = staged[slot];
    __syncwarp();
    num_staged = 0;
  };

  const int64_t first = block.start + int64_t(blockIdx.x / num_pair_groups) * kRangeColumns;
  for (int64_t segment = block.find_segment(first), column = first, last = min_of(first + kRangeColumns, block.stop);
       column < last; column = block.segment_stop(segment++)) {
    const int count = min_of(last, block.segment_stop(segment)) - column;
    const int64_t offset = column - block.segment_start(segment);
    // A column's lane does not depend on the segments, so no lane gets more than kMaxTerms.
    for (int base = -int((column - first) % kWarp); base < count; base += kChunk) {
      Key keys[kValues];
      dispatch_stored<Work>(block.dtype, [&](auto stored) {
        const auto* a = block.values<decltype(stored)>(segment, pair.i) + (offset + base + lane);
        const auto* b = block.values<decltype(stored)>(segment, pair.j) + (offset + base + lane);
        const auto load_keys = [&](bool whole) {
#pragma unroll
          for (int v = 0; v < kValues; ++v)
            keys[v] = whole || unsigned(base + lane + v * kWarp) < count ? gap_key<Work>(load(a + v * kWarp), load(b + v * kWarp)) : -1;
        };
        if (base >= 0 && base + kChunk <= count) load_keys(true);
        else load_keys(false);
      });
#pragma unroll
      for (const Key key : keys) {
        above += key > high, at_high += key == high, at_low += key == low;
        if (add_if_inside<Work>(quick, key, window, key > high)) {
          any_outside = true;
          if (key < Format<Work>::kInfinity) outside.add(key);
          else record.nonfinite = 1;
        }
        const bool between = low < key && key < high;
        if (const unsigned lanes = __ballot_sync(kAllLanes, between)) {
          if (between) staged[num_staged + __popc(lanes & ((1u << lane) - 1))] = key;
          num_staged += __popc(lanes);
        }
      }
      if (num_staged > kChunk) flush();
    }
  }

  if (num_staged) flush();
  publish(quick, window, record.sum);
  const auto publish_word = [&](auto& total, auto own) {
    if (const auto sum = warp_sum(own); sum && lane == 0) add_atomically(total, sum);
  };
  publish_word(record.above, above);
  publish_word(record.at_high, at_high);
  publish_word(record.at_low, low < high ? at_low : 0);
  if (__any_sync(kAllLanes, any_outside))
    for (int limb = 0; limb < Format<Work>::kLimbs; ++limb) publish_word(record.sum.limbs[limb], outside.limbs[limb]);
}

template <class Work>
void launch_two_sided(const Block& block, const Job& job, const Launcher& launcher) {
  const int64_t groups = ceil_div<int64_t>(job.num_pairs, kRangeWarps);
  const int64_t ranges = ceil_div<int64_t>(block.stop - block.start, kRangeColumns);
  launcher.launch_early(scan_two_sided<Work>, groups * ranges, kRangeThreads, BlockArgument(block), job, groups);
}

}  // namespace dimkrum::topk
