// Pairwise top-K distances in four stages, and what the CPU and CUDA kernels share of them.
//
//   sample   copies one secretly chosen column from each stratum;
//   bracket  finds, for each pair, keys `low` and `high` that very probably enclose its K-th largest gap;
//   scan     reads the updates once: it sums the gaps above `high`, stores those between as candidates,
//            and counts ties. For small K, `high` is infinity and nearly every gap fails one comparison;
//   select   proves from the counts that the bracket held, and finishes the sum among the candidates.
//
// With `by_outliers`, the CPU scans in another way (cpu/outliers.cpp), and may raise `low` as it goes (cpu/pruning.h).
//
// The sample decides only the time: a pair whose bracket failed is marked, and is never given a value.
// dimkrum/ops/topk/plan.py chooses every size.
#pragma once

#include <cmath>
#include <string>

#include "common/block.h"
#include "common/context.h"
#include "topk/exact_sum.h"

namespace dimkrum::topk {

// One pair's state. dimkrum/ops/topk/job.py names the same words.
template <class Work>
struct Record {
  int64_t low, high, largest;  // keys from the sample
  // The sum of the sampled gaps' squares. A few huge gaps would escape the sample, so `select` adds the squares of
  // the candidates above the K-th, over the stride.
  double sampled_squares;
  // at_low may stop growing once it has reached K, and zeros need not be counted. Where low == high, a tie may go
  // in either count, but not in both.
  int64_t above, at_high, between, at_low;
  int64_t nonfinite;
  ExactSum<Work> sum;  // of the gaps above `high`
};

struct Pair { int i, j; };

// The index-th pair i < j of n items, in row-major order.
DIMKRUM_INLINE Pair triangle_pair(int64_t index, int n) {
  const double span = 2.0 * n - 1;
  const int i = int((span - sqrt(span * span - 8.0 * double(index))) / 2);
  return {i, int(index - int64_t(i) * (2 * n - i - 1) / 2) + i + 1};
}

// Two groups of clients whose pairs are scanned together. On the diagonal they are one group.
struct Tile {
  int first_row, num_rows, first_partner, num_partners;
  DIMKRUM_INLINE bool diagonal() const { return first_row == first_partner; }
};

// The sizes that all pairs share. dimkrum/ops/topk/plan.py explains them.
struct Plan {
  bool wide;
  int64_t d, k, num_samples, stride, num_groups, low_rank, high_rank, capacity;
  bool by_outliers;  // only on the CPU
};

struct Job : Plan {
  int64_t num_clients;
  int64_t split;  // 0 for all pairs; otherwise the pairs of a client before it with a client from it on
  int64_t num_pairs, seed;
  void *sample, *records, *candidates;  // (clients, samples) values; a Record and `capacity` keys for each pair
  void* spreads;                        // with by_outliers, a value for each client

  DIMKRUM_INLINE bool two_sided() const { return high_rank > 0; }

  template <class Work>
  DIMKRUM_INLINE Work* sample_of(int client) const { return static_cast<Work*>(sample) + client * num_samples; }
  template <class Work>
  DIMKRUM_INLINE Record<Work>& record(int64_t pair) const { return static_cast<Record<Work>*>(records)[pair]; }
  template <class Work>
  DIMKRUM_INLINE KeyOf<Work>* keys(int64_t pair) const { return static_cast<KeyOf<Work>*>(candidates) + pair * capacity; }
  template <class Work>
  DIMKRUM_INLINE Work& spread(int client) const { return static_cast<Work*>(spreads)[client]; }

  DIMKRUM_INLINE Pair pair_at(int64_t index) const {
    if (!split) return triangle_pair(index, num_clients);
    const int partners = num_clients - split;
    return {int(index) / partners, int(split) + int(index) % partners};
  }

  DIMKRUM_INLINE int64_t pair_index(int i, int j) const {
    return split ? i * (num_clients - split) + j - split : i * (2 * num_clients - i - 1) / 2 + j - i - 1;
  }

  DIMKRUM_INLINE int num_tiles(int size) const {
    const int groups = ceil_div<int>(num_clients - split, size);
    return split ? ceil_div<int>(split, size) * groups : groups * (groups + 1) / 2;
  }

  DIMKRUM_INLINE Tile tile_at(int index, int size) const {
    const int n = num_clients, groups = ceil_div<int>(n - split, size);
    const Pair group = split ? Pair{index / groups, index % groups + 1} : triangle_pair(index, groups + 1);
    const int row = group.i * size, partner = split + (group.j - 1) * size;
    return {row, min_of<int>(size, (split ? split : n) - row), partner, min_of(size, n - partner)};
  }

  DIMKRUM_INLINE uint64_t random_bits(int64_t counter) const {  // SplitMix64
    uint64_t bits = seed + uint64_t(counter) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  // Columns from d on are padding, and count as zero.
  DIMKRUM_INLINE int64_t sampled_column(int64_t stratum) const {
    return stratum * stride + int64_t((random_bits(stratum) >> 32) * uint64_t(stride) >> 32);
  }

  // Slots that are equal modulo num_groups form a group, of which `bracket` sees only the largest gap.
  // Shuffling keeps a client from hiding its large values in a few groups.
  DIMKRUM_INLINE int64_t sample_slot(int64_t stratum) const {
    if (num_groups == num_samples) return stratum;
    const uint64_t within = num_groups - 1, row = stratum & ~within, bits = random_bits(~row);
    return row | ((stratum * (bits >> 32 | 1) + bits) & within);
  }

  DIMKRUM_INLINE int64_t first_stratum(const Block& block) const { return block.start / stride; }
  DIMKRUM_INLINE int64_t last_stratum(const Block& block) const {
    return block.stop == d ? num_samples : ceil_div(block.stop, stride);
  }
};

// Fills a zeroed record. kth(rank) gives the rank-th largest of the groups' keys, and `largest` is the first.
template <class Work, class Kth>
DIMKRUM_INLINE void set_bracket(const Job& job, KeyOf<Work> largest, double squares, Kth kth, Record<Work>* record) {
  constexpr KeyOf<Work> kInfinity = Format<Work>::kInfinity;
  const KeyOf<Work> low = job.low_rank <= job.num_groups ? kth(job.low_rank) : 0;
  const KeyOf<Work> high = job.two_sided() ? kth(job.high_rank) : kInfinity;
  if (!record) return;
  record->low = low;
  record->high = high;
  record->largest = largest;
  record->sampled_squares = squares;
  record->nonfinite = largest >= kInfinity;
}

// What the counts say about a pair's K-th largest gap.
struct Verdict {
  enum { kNonFinite, kFailed, kAtHigh, kBetween, kAtLow } place;
  int64_t missing;  // how many of the K gaps are not yet in the record's sum, nor ties at `high` above it

  template <class Work>
  DIMKRUM_INLINE static Verdict of(const Record<Work>& record, const Job& job) {
    const int64_t from_high = job.k - record.above, below_high = from_high - record.at_high;
    if (record.nonfinite) return {kNonFinite, 0};
    if (from_high < 0) return {kFailed, 0};
    if (below_high <= 0) return {kAtHigh, 0};
    if (record.between > job.capacity) return {kFailed, 0};
    if (below_high <= record.between) return {kBetween, below_high};
    // Zeros need no count: every gap that is left is one.
    const bool enough = record.low == 0 || below_high <= record.between + record.at_low;
    return {enough ? kAtLow : kFailed, below_high};
  }
};

// The distance, once the `larger` candidates that exceed `kth` are in `sum`.
template <class Work>
DIMKRUM_INLINE double finish(const Record<Work>& record, const Job& job, Verdict verdict, KeyOf<Work> kth,
                             int64_t larger, ExactSum<Work>& sum) {
  if (const int64_t at_high = job.k - record.above - verdict.missing) sum.add_repeated(record.high, at_high);
  if (verdict.missing) sum.add_repeated(kth, verdict.missing - larger);
  return sum.mean(job.k);
}

// Where a job's pairs go in the (n, n) results.
struct Output {
  static constexpr double kFailed = -1;
  void* distances;  // float64. Neighbouring clients' pairs also write the diagonal, so nothing needs clearing.
  double* sampled_squares;             // or null
  int64_t n, first_row, first_partner;  // the results' indices of the job's clients 0 and `split`
  double* any_failed;

  template <class Work>
  DIMKRUM_INLINE void write(const Job& job, int64_t index, double distance) const {
    const Pair pair = job.pair_at(index);
    const int64_t i = first_row + pair.i, j = first_partner + pair.j - job.split;
    double* const all = static_cast<double*>(distances);
    all[i * n + j] = all[j * n + i] = distance;
    if (j == i + 1) all[i * n + i] = 0;
    if (i == n - 2) all[j * n + j] = 0;
    if (sampled_squares) sampled_squares[i * n + j] = sampled_squares[j * n + i] = job.record<Work>(index).sampled_squares;
    if (distance == kFailed) *any_failed = 1;
  }
};

// cpu/ and cuda/ each define these. The CUDA ones only queue work.
void sample(const Block& block, const Job& job, const Context& context);
void bracket(const Job& job, const Context& context);
void scan(const Block& block, const Job& job, const Context& context);
void select(const Job& job, const Output& output, const Context& context);
std::string why_unusable();  // empty if the kernels can run
bool runs_on_host();         // also true of CUDA code that is built for the tests' emulator

// Calls visit(Work{}) with the type that gaps are rounded to.
template <class Visit>
void dispatch_work(const Job& job, Visit visit) {
  job.wide ? visit(double{}) : visit(float{});
}

}  // namespace dimkrum::topk
