// The stages before the scan: sample and bracket.
#include <algorithm>

#include "topk/cpu/keys.h"

namespace dimkrum::topk {
namespace {

constexpr int64_t kSampleCost = 32;  // one random read, in comparisons of a gap
constexpr int kMaxGroups = 1024;     // MAX_GROUPS in plan.py

template <class Work, class Stored>
void sample_strata(const Block& block, const Job& job, const Context& context) {
  // Every read misses the cache and most miss the TLB, so a batch of addresses is made first and they overlap.
  constexpr int kBatch = 512;
  const int64_t first = job.first_stratum(block), last = job.last_stratum(block);
#pragma omp parallel for schedule(static) num_threads(threads_for((last - first) * job.num_clients * kSampleCost, context))
  for (int64_t batch = first; batch < last; batch += kBatch) {
    int64_t segments[kBatch], offsets[kBatch], slots[kBatch], segment = 0;
    int count = 0;
    for (int64_t stratum = batch; stratum < min_of(batch + kBatch, last); ++stratum) {
      const int64_t column = job.sampled_column(stratum), slot = job.sample_slot(stratum);
      if (column >= job.d) {
        for (int client = 0; client < job.num_clients; ++client) job.sample_of<Work>(client)[slot] = 0;
      } else if (block.start <= column && column < block.stop) {
        if (column >= block.segment_stop(segment)) segment = block.find_segment(column, segment);
        segments[count] = segment, offsets[count] = column - block.segment_start(segment), slots[count++] = slot;
      }
    }
    for (int client = 0; client < job.num_clients; ++client) {
      Work* sample = job.sample_of<Work>(client);
      for (int i = 0; i < count; ++i) {
        if (client + 1 < job.num_clients) __builtin_prefetch(block.values<Stored>(segments[i], client + 1) + offsets[i]);
        sample[slots[i]] = simd::load_one<Work>(block.values<Stored>(segments[i], client) + offsets[i]);
      }
    }
  }
}

// In float64, where no float32 gap's square overflows or vanishes. The sample is a whole number of steps.
template <class Work>
double squared_distance(const Work* a, const Work* b, int64_t count) {
  constexpr int kLanes = simd::kLanes<double>, kVectors = 4;
  simd::Vec<double> sums[kVectors] = {};
  for (int64_t at = 0; at < count; at += kVectors * kLanes)
    unrolled<kVectors>([&](int i) {
      const auto gaps = simd::load<double>(a + at + i * kLanes) - simd::load<double>(b + at + i * kLanes);
      sums[i] += gaps * gaps;
    });
  double total = 0;
  for (const auto& sum : sums)
    for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return total;
}

// Writes the largest gap of each group to `keys`, and returns the sum of the gaps' squares in their own precision.
template <class Work>
double largest_of_groups(const Job& job, const Work* a, const Work* b, KeyOf<Work>* keys) {
  using L = KeyLanes<Work>;
  const int64_t num_groups = job.num_groups, num_samples = job.num_samples;
  double total = 0;
  for (int64_t group = 0; group < num_groups; group += L::kStep) {
    typename L::Keys most[L::kStepVectors] = {};
    simd::Vec<Work> squares[L::kStepVectors] = {};
    for (int64_t at = group; at < num_samples; at += num_groups)
      unrolled<L::kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        const auto gaps = L::gaps(simd::load<Work>(a + at + v * L::kLanes), simd::load<Work>(b + at + v * L::kLanes));
        most[v] = max_of(most[v], gaps), squares[v] += simd::Vec<Work>(gaps) * simd::Vec<Work>(gaps);
      });
    memcpy(keys + group, most, sizeof most);
    total += sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
  }
  return total;
}

template <class Work>
void bracket_pair(const Job& job, Pair pair) {
  const int64_t index = job.pair_index(pair.i, pair.j);
  const Work *a = job.sample_of<Work>(pair.i), *b = job.sample_of<Work>(pair.j);
  KeyOf<Work> few[kMaxGroups];
  KeyOf<Work>* keys = job.num_groups <= kMaxGroups ? few : job.keys<Work>(index);  // free until the scan
  double squares = largest_of_groups(job, a, b, keys);
  const KeyOf<Work> largest = largest_key<Work>(keys, job.num_groups);
  // Outside this range, the squares may have left float32's.
  if (const Work gap = bit_cast<Work>(largest); !job.wide && gap != 0 && (gap < 0x1p-40 || gap > 0x1p40))
    squares = squared_distance(a, b, job.num_samples);
  const KeyOf<Work> least = least_key<Work>(keys, job.num_groups);
  const auto kth = [&](int64_t rank) { return kth_largest<Work>(keys, job.num_groups, rank, least, largest); };
  set_bracket<Work>(job, largest, squares, kth, &(job.record<Work>(index) = {}));
}

// A median of medians of nine clients, which one far or broken client cannot move.
template <class Work>
void find_rough_centre(const Job& job, Work* centre) {
  using Values = simd::Vec<Work>;
  const auto median = [](Values a, Values b, Values c) { return max_of(min_of(a, b), min_of(max_of(a, b), c)); };
  for (int64_t at = 0; at < job.num_samples; at += simd::kLanes<Work>) {
    const auto of = [&](int ninth) {
      const Values values = simd::load<Work>(job.sample_of<Work>(ninth * job.num_clients / 9) + at);
      return values - values == 0 ? values : Values{};
    };
    const auto third = [&](int first) { return median(of(first), of(first + 3), of(first + 6)); };
    simd::store_bytes(centre + at, median(third(0), third(1), third(2)));
  }
}

// A client's spread is the `low` that it would have with the centre as its partner.
template <class Work>
void measure_spread(const Job& job, int client) {
  KeyOf<Work> keys[kMaxGroups];
  largest_of_groups(job, job.sample_of<Work>(client), job.sample_of<Work>(job.num_clients), keys);
  const KeyOf<Work> largest = largest_key<Work>(keys, job.num_groups);
  const KeyOf<Work> spread = kth_largest<Work>(keys, job.num_groups, job.low_rank, 0, largest);
  job.spread<Work>(client) = bit_cast<Work>(min_of(spread, Format<Work>::kInfinity - 1));
}

template <class Work>
void bracket_pairs(const Job& job, const Context& context) {
  // The samples of a tile's partners stay in L2 while its rows pass. A few clients still make tiles for all threads.
  const int tile_size = std::clamp<int64_t>(job.num_clients / 8, 1, 4), num_tiles = job.num_tiles(tile_size);
  const int num_spreads = job.by_outliers ? job.num_clients : 0;
  if (job.by_outliers) find_rough_centre(job, job.sample_of<Work>(job.num_clients));
  const int threads = threads_for(job.num_pairs * (job.num_samples + job.num_groups * kSelectCost), context);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static) nowait
    for (int client = 0; client < num_spreads; ++client) measure_spread<Work>(job, client);
#pragma omp for schedule(static) nowait
    for (int index = 0; index < num_tiles; ++index) {
      const Tile tile = job.tile_at(index, tile_size);
      for (int j = tile.first_partner; j < tile.first_partner + tile.num_partners; ++j)
        for (int i = tile.first_row; i < min_of(tile.first_row + tile.num_rows, j); ++i) bracket_pair<Work>(job, {i, j});
    }
  }
}

}  // namespace

void sample(const Block& block, const Job& job, const Context& context) {
  dispatch_work(job, [&](auto work) {
    dispatch_dtype(block.dtype, [&](auto stored) { sample_strata<decltype(work), decltype(stored)>(block, job, context); });
  });
}

void bracket(const Job& job, const Context& context) {
  dispatch_work(job, [&](auto work) { bracket_pairs<decltype(work)>(job, context); });
}

}  // namespace dimkrum::topk
