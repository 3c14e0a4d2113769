// The one pass over the updates.
//
// A task is a tile of clients over a range of columns, taken a step at a time through three sieves:
//
//   screen   drops the columns that matter to no pair, and packs the others together (one-sided only);
//   compare  stages, for each pair, the gaps that reach its bracket;
//   drain    counts, sums and stores a pair's staged gaps, once they fill many vectors (tally.h).
#include <atomic>
#include <memory>

#include "topk/cpu/outliers.h"
#include "topk/cpu/screen.h"
#include "topk/cpu/tally.h"

namespace dimkrum::topk {
namespace {

using simd::kLineBytes;

constexpr int kMaxPairs = kTileSize * kTileSize;
constexpr int kStretchBytes = 1024, kPrefetchBytes = kStretchBytes + 256;
// With several tiles, a range of columns is read again by each, so it should fit in L3.
constexpr int64_t kRangeBytes = 8 << 20, kMinRangeColumns = 8192;

template <class Work, bool kTwoSided>
class TileScan : ScanLanes<Work, kTwoSided> {
  using L = ScanLanes<Work, kTwoSided>;
  using typename L::Key, typename L::Keys;
  using L::kLanes, L::kStep, L::kStepVectors;
  using Values = simd::Vec<Work>;
  using Tally = PairTally<Work, kTwoSided>;

  static constexpr int kMostPacked = kStep / 2;  // a step that keeps more columns is compared where it lies

 public:
  template <class Stored>
  void run(const Block& block, const Job& job, Tile tile, int64_t first, int64_t last) {
    begin(job, tile);
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t, int64_t count) {
      const Stored* rows[kMaxRows];
      for (int row = 0; row < num_rows_; ++row) rows[row] = block.values<Stored>(segment, client_of(row)) + offset;
      int64_t at = 0;
      for (; at + kStep <= count; at += kStep)
        take_step(
            job, [&](int row, int v) DIMKRUM_INLINE_LAMBDA { return simd::load<Work>(rows[row] + at + v * kLanes); },
            [&rows, at, num_rows = num_rows_](int row, int half, int further) DIMKRUM_INLINE_LAMBDA {
              prefetch(rows, num_rows, uint64_t(at) / kStep + further, half * num_rows + row);
            });
      if (at < count) take_short_step(job, rows, at, count);
    });
    if (num_packed_) {
      for (int row = 0; row < num_rows_; ++row) std::fill(packed_[row] + num_packed_, packed_[row] + kStep, 0);
      compare(job, packed_, [](int) {});
    }
    for (int number = 0; number < num_pairs_; ++number) {
      if (num_staged_[number]) drain(job, number);
      tallies_[number].end(job);
    }
  }

 private:
  // Rows take a group's clients from its two ends in turn. A constant stride from row to row would set off the
  // processor's own prefetcher, which at some strides made the scan take 1.7x as long.
  int client_of(int row) const {
    const auto zigzag = [](int place, int count) { return place % 2 ? count - 1 - place / 2 : place / 2; };
    return row < tile_.num_rows ? tile_.first_row + zigzag(row, tile_.num_rows)
                                : tile_.first_partner + zigzag(row - tile_.num_rows, tile_.num_partners);
  }
  int first_partner_row(int a) const { return tile_.diagonal() ? a + 1 : tile_.num_rows; }

  void begin(const Job& job, Tile tile) {
    tile_ = tile;
    num_rows_ = tile.num_rows + (tile.diagonal() ? 0 : tile.num_partners);
    num_pairs_ = num_packed_ = 0;
    Reaches<Work> reaches(num_rows_);
    for (int a = 0; a < tile.num_rows; ++a)
      for (int b = first_partner_row(a); b < num_rows_; ++b, ++num_pairs_) {
        const int i = client_of(a), j = client_of(b);
        limits_[num_pairs_] = tallies_[num_pairs_].begin(job, job.pair_index(min_of(i, j), max_of(i, j)));
        num_staged_[num_pairs_] = 0;
        reaches.set_limit(a, b, limits_[num_pairs_]);
      }
    reaches.share_out(reaches_);
  }

  // Memory is busy only while requests keep coming, so each step asks for later columns in 2 * num_rows small turns,
  // spread over all its work. The turns of a few steps take the next stretch of each row in order, which is faster
  // than a little of every row when the rows are aligned alike.
  template <class Stored>
  DIMKRUM_INLINE static void prefetch(const Stored* const* rows, int num_rows, uint64_t step, int turn) {
    constexpr unsigned kTurnBytes = kStep * sizeof(Stored) / 2, kTurnsPerRow = kStretchBytes / kTurnBytes;
    constexpr unsigned kSteps = kTurnsPerRow / 2;
    const unsigned place = step % kSteps * 2 * num_rows + turn;
    const uintptr_t stretch = reinterpret_cast<uintptr_t>(rows[place / kTurnsPerRow]) + step / kSteps * kStretchBytes;
    const uintptr_t start = stretch + kPrefetchBytes + place % kTurnsPerRow * kTurnBytes;
    for (unsigned byte = 0; byte < kTurnBytes; byte += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 0);
  }

  // Zeros fill the step, and their gaps pass no limit.
  template <class Stored>
  __attribute__((noinline)) void take_short_step(const Job& job, const Stored* const* rows, int64_t at, int64_t count) {
    const auto load = [&](int row, int v) {
      const int64_t column = at + v * kLanes;
      return column < count ? simd::load_first<Work>(rows[row] + column, count - column) : Values{};
    };
    take_step(job, load, [](int, int, int) {});
  }

  // load(row, v) gives the v-th vector of a row's step. prefetch(row, half, further) takes one of the row's two
  // turns, in this step or `further` steps on.
  template <class Load, class Prefetch>
  DIMKRUM_INLINE void take_step(const Job& job, Load load, Prefetch prefetch) {
    const auto load_rows = [&](int first, int last) DIMKRUM_INLINE_LAMBDA {
      Overlap<Work> overlap;
      for (int row = first; row < last; ++row) {
        const Work reach = reaches_[row];
        prefetch(row, 0, 0);
        unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
          const Values values = load(row, v);
          *reinterpret_cast<Values*>(step_[row] + v * kLanes) = values;
          if (!kTwoSided) overlap.add(v, values, reach);
        });
      }
      return overlap;
    };
    const Overlap<Work> own = load_rows(0, tile_.num_rows);
    uint64_t kept = own.may_lie_above(own);
    if (!tile_.diagonal()) {
      const Overlap<Work> partners = load_rows(tile_.num_rows, num_rows_);
      kept = own.may_lie_above(partners) | partners.may_lie_above(own);
    }

    const auto prefetch_rest = [prefetch](int row) DIMKRUM_INLINE_LAMBDA { prefetch(row, 1, 0); };
    if (kTwoSided || __builtin_popcountll(kept) > kMostPacked) return compare(job, step_, prefetch_rest);
    const ColumnPicker<Work> picker(kept);
    const int num_rows = num_rows_, at = num_packed_;
    picker.copy(num_rows, [&](int row) DIMKRUM_INLINE_LAMBDA {
      prefetch_rest(row);
      return std::pair(step_[row], packed_[row] + at);
    });
    if ((num_packed_ = at + picker.count) < kStep) return;
    compare(job, packed_, [prefetch](int row) DIMKRUM_INLINE_LAMBDA { prefetch(row, 0, 1), prefetch(row, 1, 1); });
    for (int row = 0; row < num_rows; ++row) std::copy_n(packed_[row] + kStep, kMostPacked, packed_[row]);
    num_packed_ -= kStep;
  }

  // Takes a step of every pair, and calls prefetch(row) once for each row along the way.
  template <int Width, class Prefetch>
  __attribute__((noinline)) void compare(const Job& job, const Work (*rows)[Width], Prefetch prefetch) {
    constexpr int kPairsPerPrefetch = 4;
    const int num_rows = num_rows_, num_own = tile_.num_rows;
    const bool stages_all = kTwoSided && 3 * job.k > 2 * job.d;  // dropping the others would cost more than it saves
    bool any_full = false;
    for (int a = 0, number = 0; a < num_own; ++a) {
      Values own[kStepVectors];
      unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA { own[v] = simd::load<Work>(rows[a] + v * kLanes); });
      for (int b = first_partner_row(a); b < num_rows; ++b, ++number) {
        if (number % kPairsPerPrefetch == 0 && number / kPairsPerPrefetch < num_rows) prefetch(number / kPairsPerPrefetch);
        Keys gaps[kStepVectors];
        unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
          gaps[v] = L::gaps(own[v], simd::load<Work>(rows[b] + v * kLanes));
        });
        any_full |= stage(number, gaps, stages_all) >= Tally::kDrained;
      }
    }
    for (int row = ceil_div(num_pairs_, kPairsPerPrefetch); row < num_rows; ++row) prefetch(row);
    if (any_full)
      for (int number = 0; number < num_pairs_; ++number)
        if (num_staged_[number] >= Tally::kDrained) drain(job, number);
  }

  // Returns how many gaps the pair has staged in all.
  DIMKRUM_INLINE int stage(int number, const Keys (&gaps)[kStepVectors], bool stages_all) {
    const Keys limit = L::all(limits_[number]);
    int count = num_staged_[number];
    const auto append = [&](Keys keys) DIMKRUM_INLINE_LAMBDA {
      Key* to = tallies_[number].staged + count;
      if (stages_all) simd::store_bytes(to, keys), count += kLanes;
      else count += simd::compress(to, keys, simd::greater_bits(keys, limit));
    };
    // Where survivors are rare, a lane seldom has two, and its largest gap stands for all four.
    const Keys first = max_of(gaps[0], gaps[1]), second = max_of(gaps[2], gaps[3]);
    const Keys runner_up = max_of(min_of(first, second), max_of(min_of(gaps[0], gaps[1]), min_of(gaps[2], gaps[3])));
    if (kTwoSided || simd::greater_bits(runner_up, limit))
      unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA { append(gaps[v]); });
    else
      append(max_of(first, second));
    return num_staged_[number] = count;
  }

  void drain(const Job& job, int number) {
    limits_[number] = tallies_[number].drain(job, std::exchange(num_staged_[number], 0));
  }

  alignas(kLineBytes) Work step_[kMaxRows][kStep];
  alignas(kLineBytes) Work packed_[kMaxRows][kStep + kMostPacked + ColumnPicker<Work>::kSpare];
  Work reaches_[kMaxRows];
  // Every step reads these two for every pair, so they lie together and not in the tallies.
  Key limits_[kMaxPairs];
  int num_staged_[kMaxPairs];
  Tally tallies_[kMaxPairs];
  Tile tile_;
  int num_rows_, num_pairs_, num_packed_;
};

template <class Work, bool kTwoSided>
void scan_tasks(const Block& block, const Job& job, const Context& context) {
  const int64_t width = block.stop - block.start, widest = max_of(job.split, job.num_clients - job.split);
  const bool fits_one_tile = job.num_pairs <= kMaxPairs && job.num_clients <= kMaxRows;
  const int tile_size = fits_one_tile ? widest : ceil_div(widest, ceil_div<int64_t>(widest, kTileSize));
  const int num_tiles = job.num_tiles(tile_size);
  const int threads = threads_for((job.num_pairs + job.num_clients) * width * (kTwoSided ? 4 : 1), context);
  const int64_t balanced = ceil_div<int64_t>(width * num_tiles, threads > 1 ? 8 * threads : 1);
  const int64_t cached = kRangeBytes / (job.num_clients * sizeof(Work));
  const int64_t range = ceil_div<int64_t>(max_of(min_of(balanced, cached), kMinRangeColumns), 1024) * 1024;
  const int64_t num_tasks = ceil_div(width, range) * num_tiles;

  // Allocated out here, since an exception cannot leave a parallel region.
  const std::unique_ptr<TileScan<Work, kTwoSided>[]> scans(new TileScan<Work, kTwoSided>[threads]);
  std::atomic<int64_t> next_task{0};
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (int thread = 0; thread < threads; ++thread)
    for (int64_t task; (task = next_task++) < num_tasks;) {
      const int64_t first = block.start + task / num_tiles * range;
      const Tile tile = job.tile_at(task % num_tiles, tile_size);
      dispatch_dtype(block.dtype, [&](auto stored) {
        if constexpr (sizeof stored <= sizeof(Work))
          scans[thread].template run<decltype(stored)>(block, job, tile, first, min_of(first + range, block.stop));
      });
    }
}

}  // namespace

void scan(const Block& block, const Job& job, const Context& context) {
  if (job.by_outliers) return scan_outliers(block, job, context);
  dispatch_work(job, [&](auto work) {
    using Work = decltype(work);
    job.two_sided() ? scan_tasks<Work, true>(block, job, context) : scan_tasks<Work, false>(block, job, context);
  });
}

}  // namespace dimkrum::topk
