// The one pass over the updates.
//
// A task is a tile of clients over a range of columns. It widens a step of columns from each client into an
// aligned buffer that stays in L1, prefetches a later step, and compares every pair within the buffer.
// Counts and candidates gather in the task, and join the shared records by atomic addition.
#include <atomic>
#include <memory>

#include "topk/cpu/lanes.h"

namespace dimkrum::topk {
namespace {

constexpr int kTileSize = 16;
constexpr int64_t kPrefetchBytes = 1024;
// With several tiles, a range of columns is read again by each, so it should fit in L3.
constexpr int64_t kRangeBytes = 8 << 20, kMinRangeColumns = 8192;

template <class T>
T add_atomically(T& total, T amount) { return amount ? __atomic_fetch_add(&total, amount, __ATOMIC_RELAXED) : 0; }
inline int64_t read_atomically(const int64_t& word) { return __atomic_load_n(&word, __ATOMIC_RELAXED); }

template <class Work, bool kTwoSided>
class TileScan : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;
  using Values = simd::Vec<Work>;

  // One-sided, a client's step stays in registers. Two-sided, it is long enough to hide the reductions.
  static constexpr int kVectors = kTwoSided ? 2048 / simd::kBytes : simd::kBytes == 64 ? 4 : 8;
  static constexpr int kStep = kVectors * kLanes, kMaxPairs = kTileSize * kTileSize, kStaged = 64;
  static_assert(kVectors <= SumAbove<Work>::kMaxVectors);

  struct PairState {
    int a, b;  // rows of the buffer
    int64_t index;
    int num_staged;
    Key staged[kStaged + (kTwoSided ? 0 : kStep) + kLanes];
    Record<Work> own;
  };

 public:
  template <class Stored>
  void run(const Block& block, const Job& job, Tile tile, int64_t first, int64_t last) {
    begin(job, tile);
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t, int64_t count) {
      const Stored* rows[2 * kTileSize];
      for (int row = 0; row < num_rows_; ++row) rows[row] = block.values<Stored>(segment, client_of(tile, row)) + offset;
      for (int64_t at = 0; at < count; at += kStep) {
        load_step(rows, at, count - at);
        if constexpr (kTwoSided) sum_step(job, kStep - min_of<int64_t>(kStep, count - at));
        else filter_step(job, tile);
      }
    });
    for (int pair = 0; pair < num_pairs_; ++pair) end(job, pairs_[pair]);
  }

 private:
  static int client_of(Tile tile, int row) {
    return row < tile.num_rows ? tile.first_row + row : tile.first_partner + row - tile.num_rows;
  }
  static int first_partner_row(Tile tile, int a) { return tile.diagonal() ? a + 1 : tile.num_rows; }

  void begin(const Job& job, Tile tile) {
    num_rows_ = tile.num_rows + (tile.diagonal() ? 0 : tile.num_partners);
    num_pairs_ = 0;
    for (int a = 0; a < tile.num_rows; ++a)
      for (int b = first_partner_row(tile, a); b < num_rows_; ++b, ++num_pairs_) {
        PairState& pair = pairs_[num_pairs_];
        pair.a = a, pair.b = b, pair.num_staged = 0;
        pair.index = job.pair_index(client_of(tile, a), client_of(tile, b));
        const Record<Work>& record = job.record<Work>(pair.index);
        pair.own.low = record.low, pair.own.high = record.high, pair.own.largest = record.largest;
        pair.own.above = pair.own.at_high = pair.own.at_low = 0;
        pair.own.nonfinite = read_atomically(record.nonfinite);
        if (kTwoSided) pair.own.sum = {};
        const bool counts_ties = record.low > 0 && read_atomically(record.at_low) < job.k;
        limits_[num_pairs_] = pair.own.nonfinite ? F::kMagnitude : record.low - counts_ties;
      }
  }

  void end(const Job& job, PairState& pair) {
    Record<Work>& record = job.record<Work>(pair.index);
    flush(job, pair);
    add_atomically(record.at_low, pair.own.at_low);
    if (pair.own.nonfinite) __atomic_store_n(&record.nonfinite, 1, __ATOMIC_RELAXED);
    if (!kTwoSided) return;
    add_atomically(record.above, pair.own.above);
    add_atomically(record.at_high, pair.own.at_high);
    for (int i = 0; i < F::kLimbs; ++i) add_atomically(record.sum.limbs[i], pair.own.sum.limbs[i]);
  }

  static void flush(const Job& job, PairState& pair) {
    const int64_t at = add_atomically<int64_t>(job.record<Work>(pair.index).between, pair.num_staged);
    if (at + pair.num_staged <= job.capacity) memcpy(job.keys<Work>(pair.index) + at, pair.staged, pair.num_staged * sizeof(Key));
    pair.num_staged = 0;
  }

  template <class Stored>
  DIMKRUM_INLINE void load_step(const Stored* const* rows, int64_t at, int64_t available) {
    constexpr int64_t kStepBytes = kStep * sizeof(Stored), kAhead = max_of(kPrefetchBytes, kStepBytes);
    for (int row = 0; row < num_rows_; ++row) {
      const Stored* from = rows[row] + at;
      if (__builtin_expect(available >= kStep, 1)) {
        for (int64_t byte = 0; byte < kStepBytes; byte += 64)
          __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + kAhead + byte), 0, 2);
        for (int v = 0; v < kVectors; ++v) step_[row][v] = simd::load<Work>(from + v * kLanes);
      } else {
        for (int v = 0; v < kVectors; ++v)
          step_[row][v] = v * kLanes < available ? simd::load_first<Work>(from + v * kLanes, available - v * kLanes) : Values{};
      }
    }
  }

  // One-sided. Pairs with a gap past their limit are queued, not branched on: about one in eight has one.
  DIMKRUM_INLINE void filter_step(const Job& job, Tile tile) {
    int queue[kMaxPairs + 1], queued = 0, pair = 0;
    const int num_rows = num_rows_;
    for (int a = 0; a < tile.num_rows; ++a) {
      Values own[kVectors];
      for (int v = 0; v < kVectors; ++v) own[v] = step_[a][v];
      for (int b = first_partner_row(tile, a); b < num_rows; ++b, ++pair) {
        Keys most = L::gaps(own[0], step_[b][0]);
        for (int v = 1; v < kVectors; ++v) most = max_of(most, L::gaps(own[v], step_[b][v]));
        queue[queued] = pair;
        queued += simd::greater_bits(most, L::all(limits_[pair])) != 0;
      }
    }
    for (int i = 0; i < queued; ++i) keep_survivors(job, queue[i]);
  }

  DIMKRUM_INLINE void keep_survivors(const Job& job, int number) {
    PairState& pair = pairs_[number];
    const Keys low = L::all(pair.own.low), limit = L::all(limits_[number]);
    Keys most{};
    int staged = pair.num_staged, survivors = staged;
    for (int v = 0; v < kVectors; ++v) {
      const Keys gaps = L::gaps(step_[pair.a][v], step_[pair.b][v]);
      most = max_of(most, gaps);
      survivors += __builtin_popcount(simd::greater_bits(gaps, limit));
      staged += simd::compress(pair.staged + staged, gaps, simd::greater_bits(gaps, low));
    }
    pair.num_staged = staged;
    if (staged >= kStaged) flush(job, pair);
    if (survivors > staged && (pair.own.at_low += survivors - staged) >= min_of<int64_t>(job.k, 1024)) {
      // K ties prove all that ties can, so later ones need not leave the quick path.
      const int64_t earlier = add_atomically(job.record<Work>(pair.index).at_low, pair.own.at_low);
      if (earlier + pair.own.at_low >= job.k) limits_[number] = pair.own.low;
      pair.own.at_low = 0;
    }
    if (simd::greater_bits(most, L::all(F::kInfinity - 1))) pair.own.nonfinite = 1, limits_[number] = F::kMagnitude;
  }

  // Two-sided. The last `padding` columns of the step are zeros that belong to no client.
  DIMKRUM_INLINE void sum_step(const Job& job, int padding) {
    for (int number = 0; number < num_pairs_; ++number) {
      PairState& pair = pairs_[number];
      Record<Work>& own = pair.own;
      if (own.nonfinite) continue;
      const Keys low = L::all(own.low), high = L::all(own.high);
      SumAbove<Work> sum(own.high, own.largest, own.sum);
      Keys at_low{}, at_high{};
      int staged = pair.num_staged;
      for (int v = 0; v < kVectors; ++v) {
        const Keys gaps = L::gaps(step_[pair.a][v], step_[pair.b][v]);
        sum.add(gaps);
        at_low = gaps == low ? at_low + 1 : at_low;
        at_high = gaps == high ? at_high + 1 : at_high;
        staged += simd::compress(pair.staged + staged, gaps, simd::greater_bits(gaps, low) & simd::greater_bits(high, gaps));
        if (__builtin_expect(staged >= kStaged, 0)) pair.num_staged = staged, flush(job, pair), staged = 0;
      }
      pair.num_staged = staged;
      own.above += sum.finish();
      own.nonfinite = sum.nonfinite;
      own.at_high += L::total(at_high) - (own.high == 0 ? padding : 0);
      if (0 < own.low && own.low < own.high) own.at_low += L::total(at_low);
    }
  }

  Values step_[2 * kTileSize][kVectors];
  Key limits_[kMaxPairs];  // a gap survives if its key is greater
  PairState pairs_[kMaxPairs];
  int num_rows_, num_pairs_;
};

template <class Work, bool kTwoSided>
void scan_tasks(const Block& block, const Job& job, const Context& context) {
  const int64_t width = block.stop - block.start, widest = max_of(job.split, job.num_clients - job.split);
  const int tile_size = ceil_div(widest, ceil_div<int64_t>(widest, kTileSize)), num_tiles = job.num_tiles(tile_size);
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
  dispatch_work(job, [&](auto work) {
    using Work = decltype(work);
    job.two_sided() ? scan_tasks<Work, true>(block, job, context) : scan_tasks<Work, false>(block, job, context);
  });
}

}  // namespace dimkrum::topk
