// The one pass over the updates.
//
// A task is a tile of clients over a range of columns. It widens a step of columns from each client into an
// aligned buffer that stays in L1, prefetches a later step, and compares every pair within the buffer.
// Counts and candidates gather in the task, and join the shared records by atomic addition.
#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "topk/cpu/lanes.h"

namespace dimkrum::topk {
namespace {

constexpr int kTileSize = 16;
constexpr int kLineBytes = 64, kPrefetchBytes = 1024;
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
  static constexpr int kStep = kVectors * kLanes, kMaxPairs = kTileSize * kTileSize;
  static constexpr int kSifted = kTwoSided ? kStep : 512 / sizeof(Key);  // keys sifted at a time
  static constexpr int kPublished = 1024 / sizeof(Key);  // candidates for each atomic, which takes 100 ns across cores
  static_assert(kVectors <= SumAbove<Work>::kMaxVectors);

  struct PairState {
    int a, b;  // rows of the buffer
    int num_staged, num_found;
    int64_t index;
    Record<Work> own;
    Key staged[kTwoSided ? 1 : kSifted];  // bits of differences, yet to be sifted
    Key found[kPublished + kSifted + kLanes];
  };

 public:
  template <class Stored>
  void run(const Block& block, const Job& job, Tile tile, int64_t first, int64_t last) {
    begin(job, tile);
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t, int64_t count) {
      const Stored* rows[2 * kTileSize];
      for (int row = 0; row < num_rows_; ++row) rows[row] = block.values<Stored>(segment, client_of(tile, row)) + offset;
      constexpr int kStepBytes = kStep * sizeof(Stored);
      num_lines_ = 0;
      for (int row = 0; row < num_rows_; ++row)
        for (int byte = 0; byte < kStepBytes; byte += kLineBytes)
          lines_[num_lines_++] = reinterpret_cast<uintptr_t>(rows[row]) + max_of(kPrefetchBytes, kStepBytes) + byte;
      for (int64_t at = 0; at < count; at += kStep) {
        load_step(rows, at, count - at);
        if constexpr (kTwoSided) sum_step(job, at * sizeof(Stored), kStep - min_of<int64_t>(kStep, count - at));
        else filter_step(job, tile, at * sizeof(Stored));
      }
    });
    for (int number = 0; number < num_pairs_; ++number) end(job, number);
  }

 private:
  static int client_of(Tile tile, int row) {
    return row < tile.num_rows ? tile.first_row + row : tile.first_partner + row - tile.num_rows;
  }
  static int first_partner_row(Tile tile, int a) { return tile.diagonal() ? a + 1 : tile.num_rows; }

  void begin(const Job& job, Tile tile) {
    num_rows_ = tile.num_rows + (tile.diagonal() ? 0 : tile.num_partners);
    num_pairs_ = 0;
    memset(hit_lanes_, 0, sizeof hit_lanes_);
    for (int a = 0; a < tile.num_rows; ++a)
      for (int b = first_partner_row(tile, a); b < num_rows_; ++b, ++num_pairs_) {
        PairState& pair = pairs_[num_pairs_];
        pair.a = a, pair.b = b, pair.num_staged = pair.num_found = 0;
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

  void end(const Job& job, int number) {
    PairState& pair = pairs_[number];
    Record<Work>& record = job.record<Work>(pair.index);
    if constexpr (!kTwoSided)
      if (pair.num_staged) drain(job, number);
    publish(job, pair);
    if (pair.own.nonfinite) __atomic_store_n(&record.nonfinite, 1, __ATOMIC_RELAXED);
    if (!kTwoSided) return;
    add_atomically(record.above, pair.own.above);
    add_atomically(record.at_high, pair.own.at_high);
    add_atomically(record.at_low, pair.own.at_low);
    for (int i = 0; i < F::kLimbs; ++i) add_atomically(record.sum.limbs[i], pair.own.sum.limbs[i]);
  }

  template <class Stored>
  DIMKRUM_INLINE void load_step(const Stored* const* rows, int64_t at, int64_t available) {
    for (int row = 0, num_rows = num_rows_; row < num_rows; ++row) {
      const Stored* from = rows[row] + at;
      if (__builtin_expect(available >= kStep, 1)) {
        for (int v = 0; v < kVectors; ++v) step_[row][v] = simd::load<Work>(from + v * kLanes);
      } else {
        for (int v = 0; v < kVectors; ++v)
          step_[row][v] = v * kLanes < available ? simd::load_first<Work>(from + v * kLanes, available - v * kLanes) : Values{};
      }
    }
  }

  // Non-temporal, and spread among the pairs: in one burst, or with any other hint, the scan took 1.3x as long.
  DIMKRUM_INLINE void prefetch(int line, int64_t offset) const {
    __builtin_prefetch(reinterpret_cast<const void*>(lines_[line] + offset), 0, 0);
  }

  // One-sided. A lane with a gap past its pair's limit is staged whole, to be sifted later with many others.
  DIMKRUM_INLINE void filter_step(const Job& job, Tile tile, int64_t offset) {
    const int num_rows = num_rows_, num_lines = num_lines_;
    int number = 0;
    for (int a = 0; a < tile.num_rows; ++a) {
      Values own[kVectors];
      for (int v = 0; v < kVectors; ++v) own[v] = step_[a][v];
      for (int b = first_partner_row(tile, a); b < num_rows; ++b, ++number) {
        if (number < num_lines) prefetch(number, offset);
        Keys most = L::gaps(own[0], step_[b][0]);
        for (int v = 1; v < kVectors; ++v) most = max_of(most, L::gaps(own[v], step_[b][v]));
        hit_lanes_[number] = simd::greater_bits(most, L::all(limits_[number]));
      }
    }
    for (int line = number; line < num_lines; ++line) prefetch(line, offset);
    for (int first = 0; first < number; first += 64) {
      using Masks = simd::Vec<int32_t>;
      uint64_t hits = 0;
      for (int at = 0; at < 64; at += simd::kLanes<int32_t>)
        hits |= uint64_t(simd::greater_bits(simd::load_bytes<Masks>(hit_lanes_ + first + at), Masks{})) << at;
      for (; hits; hits &= hits - 1) stage_lanes(job, first + __builtin_ctzll(hits));
    }
  }

  DIMKRUM_INLINE void stage_lanes(const Job& job, int number) {
    PairState& pair = pairs_[number];
    const Work *a = reinterpret_cast<const Work*>(step_[pair.a]), *b = reinterpret_cast<const Work*>(step_[pair.b]);
    uint32_t lanes = hit_lanes_[number];
    do {
      const int lane = __builtin_ctz(lanes), at = pair.num_staged;
      Work differences[kVectors];
      for (int v = 0; v < kVectors; ++v) differences[v] = a[v * kLanes + lane] - b[v * kLanes + lane];
      memcpy(pair.staged + at, differences, sizeof differences);
      if ((pair.num_staged = at + kVectors) == kSifted) drain(job, number);
    } while (lanes &= lanes - 1);
  }

  // Keeps the gaps that are strictly inside the pair's bracket. load(v) gives each vector of them once.
  template <class Load>
  DIMKRUM_INLINE static void sift(const Job& job, PairState& pair, Load load) {
    const Keys low = L::all(pair.own.low), high = L::all(pair.own.high);
    int count = pair.num_found;
#pragma GCC unroll 4
    for (int v = 0; v < kSifted / kLanes; ++v) {
      const Keys gaps = load(v);
      count += simd::compress(pair.found + count, gaps, simd::greater_bits(gaps, low) & simd::greater_bits(high, gaps));
    }
    if ((pair.num_found = count) >= kPublished) publish(job, pair);
  }

  static void publish(const Job& job, PairState& pair) {
    const int count = std::exchange(pair.num_found, 0);
    const int64_t at = add_atomically<int64_t>(job.record<Work>(pair.index).between, count);
    if (at + count <= job.capacity) memcpy(job.keys<Work>(pair.index) + at, pair.found, count * sizeof(Key));
  }

  __attribute__((noinline)) void drain(const Job& job, int number) {
    PairState& pair = pairs_[number];
    std::fill(pair.staged + std::exchange(pair.num_staged, 0), pair.staged + kSifted, 0);
    const Keys low = L::all(pair.own.low);
    Keys most{}, ties{};
    sift(job, pair, [&](int v) {
      const Keys gaps = simd::load_bytes<Keys>(pair.staged + v * kLanes) & F::kMagnitude;
      most = max_of(most, gaps), ties = gaps == low ? ties + 1 : ties;
      return gaps;
    });
    // K ties prove all that ties can, so later ones need not leave the quick path.
    if (const int64_t more = L::total(ties); more && limits_[number] < pair.own.low)
      if (add_atomically(job.record<Work>(pair.index).at_low, more) + more >= job.k) limits_[number] = pair.own.low;
    if (simd::greater_bits(most, L::all(F::kInfinity - 1))) pair.own.nonfinite = 1, limits_[number] = F::kMagnitude;
  }

  // Two-sided. The last `padding` columns of the step are zeros that belong to no client.
  DIMKRUM_INLINE void sum_step(const Job& job, int64_t offset, int padding) {
    const int lines_per_pair = ceil_div(num_lines_, max_of(num_pairs_, 1));
    for (int number = 0, line = 0; number < num_pairs_; ++number) {
      for (const int last = min_of(line + lines_per_pair, num_lines_); line < last; ++line) prefetch(line, offset);
      PairState& pair = pairs_[number];
      Record<Work>& own = pair.own;
      if (own.nonfinite) continue;
      const Values *a = step_[pair.a], *b = step_[pair.b];
      const Keys low = L::all(own.low), high = L::all(own.high);
      SumAbove<Work> sum(own.high, own.largest, own.sum);
      Keys at_low{}, at_high{};
      sift(job, pair, [&](int v) {
        const Keys gaps = L::gaps(a[v], b[v]);
        sum.add(gaps);
        at_low = gaps == low ? at_low + 1 : at_low, at_high = gaps == high ? at_high + 1 : at_high;
        return gaps;
      });
      own.above += sum.finish([&](auto visit) { for (int v = 0; v < kVectors; ++v) visit(L::gaps(a[v], b[v])); });
      own.nonfinite = sum.nonfinite;
      own.at_high += L::total(at_high) - (own.high == 0 ? padding : 0);
      if (own.low < own.high) own.at_low += L::total(at_low);
    }
  }

  Values step_[2 * kTileSize][kVectors];
  int32_t hit_lanes_[kMaxPairs];
  Key limits_[kMaxPairs];  // a gap survives if its key is greater
  PairState pairs_[kMaxPairs];
  uintptr_t lines_[2 * kTileSize * kVectors * simd::kBytes / kLineBytes];  // to prefetch in a run's first step
  int num_rows_, num_pairs_, num_lines_;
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
