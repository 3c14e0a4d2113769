// The one pass over the updates of many clients, at a cost that follows the survivors and not the pairs.
//
// A task is a tile of up to 64 x 64 clients over a range of columns, taken a step at a time:
//
//   load     copies the step, and takes a weighted mean of each column as its centre;
//   list     transposes it, and lists the few values that lie beyond their client's reach (reaches.h);
//   compare  takes each such outlier against its whole column, and stages the gaps that pass their limits.
//
// A pair of near twins would leave both no reach, so it is compared directly in every column. So are all pairs in
// a step with many outliers, which bounds the cost of any input.
#include "topk/cpu/outliers.h"

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "topk/cpu/bit_queue.h"
#include "topk/cpu/pruning.h"
#include "topk/cpu/reaches.h"
#include "topk/cpu/transpose.h"

namespace dimkrum::topk {
namespace {

using simd::kLineBytes;

#ifndef STEP
#define STEP 64
#endif
#ifndef STRETCH
#define STRETCH 1024
#endif
#ifndef STAGED
#define STAGED 64
#endif
#ifndef HINT
#define HINT 2
#endif
constexpr int64_t kRangeColumns = 1 << 15;
constexpr unsigned kStep = STEP, kStretchBytes = STRETCH;

// Fetches the rows' next stretch a line at a time, between pieces of arithmetic. Each step takes the whole stretch
// of a few rows, since memory is slow to serve a little of each of a hundred.
struct Prefetcher {
  static constexpr unsigned kLines = kStretchBytes / kLineBytes;
  const uintptr_t* stretches;
  unsigned line, last_line;

  DIMKRUM_INLINE void fetch_one() {
    if (line == last_line) return;
    __builtin_prefetch(reinterpret_cast<const void*>(stretches[line / kLines] + line % kLines * kLineBytes), 0, HINT);
    ++line;
  }
  DIMKRUM_INLINE void fetch_rest() {
    while (line != last_line) fetch_one();
  }
};

template <class Work>
class OutlierScan : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;
  using Values = simd::Vec<Work>;
  using Candidates = PrunedCandidates<Work>;
  using Queue = BitQueue<2 * kSide * kSide>;

  static constexpr unsigned kStepVectors = kStep / kLanes, kHeld = min_of(kStepVectors, 8u);
  static constexpr unsigned kStaged = STAGED * sizeof(float) / sizeof(Key);
  static constexpr unsigned kUnit = max_of(kLanes, 8);  // of the clients in a column
  static constexpr Work kCloseShare = 0.4;  // of the sum of two spreads, under which a pair's limit makes it close
  static constexpr unsigned kPairsPerOutlier = 4;  // whose direct comparison over a step costs as much

 public:
  void begin(const Job& job, Tile tile) {
    job_ = &job, tile_ = tile, places_ = Places(tile);
    places_.for_each([&](unsigned place) { spreads_[place] = job.spread<Work>(client_of(place)); });
    num_pairs_ = 0;
    places_.for_each_pair([&](unsigned a, unsigned b) {
      const unsigned pair = pair_number(a, b);
      limits_[pair] = Candidates(job, index_of(a, b)).limit(), num_staged_[pair] = 0;
      all_pairs_[num_pairs_++] = a * kPlaces + b;
    });
  }

  template <class Stored>
  void run(const Block& block, int64_t first, int64_t last) {
    plan_range();
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t, int64_t count) {
      constexpr unsigned kStepsPerStretch = kStretchBytes / (kStep * sizeof(Stored));
      const Stored* rows[kPlaces];
      uintptr_t stretches[kPlaces];
      for (unsigned i = 0; i < num_live_; ++i) rows[i] = block.values<Stored>(segment, client_of(live_[i])) + offset;
      for (int64_t at = 0; at < count; at += kStep) {
        const unsigned turn = at / kStep % kStepsPerStretch, num_lines = num_live_ * Prefetcher::kLines;
        if (turn == 0)
          for (unsigned i = 0; i < num_live_; ++i) stretches[i] = uintptr_t(rows[i] + at) + kStretchBytes + kLineBytes - 1;
        prefetcher_ = {stretches, turn * num_lines / kStepsPerStretch, (turn + 1) * num_lines / kStepsPerStretch};
        if (at + kStep <= count)
          load([&](unsigned i, unsigned column) DIMKRUM_INLINE_LAMBDA { return simd::load<Work>(rows[i] + at + column); });
        else  // zeros fill the step, and their gaps pass no limit
          load([&, rest = count - at](unsigned i, unsigned column) {
            return column < rest ? simd::load_first<Work>(rows[i] + at + column, rest - column) : Values{};
          });
        take_step();
      }
    });
  }

  void end() {
    places_.for_each_pair([&](unsigned a, unsigned b) {
      if (num_staged_[pair_number(a, b)]) publish(a, b);
    });
  }

 private:
  int client_of(unsigned place) const { return (place < kSide ? tile_.first_row : tile_.first_partner) + place % kSide; }
  int64_t index_of(unsigned a, unsigned b) const { return job_->pair_index(client_of(min_of(a, b)), client_of(max_of(a, b))); }

  // Limits only rise, so what is decided here holds for the range.
  void plan_range() {
    bool is_live[kPlaces] = {};  // a client that is not finite has no pair left, and would spoil the centre
    num_close_ = 0;
    std::fill_n(&reaches_.limits[0][0], kPlaces * kSide, F::kMagnitude);
    places_.for_each_pair([&](unsigned a, unsigned b) {
      const Key limit = limits_[pair_number(a, b)];
      if (limit == F::kMagnitude) return;
      is_live[a] = is_live[b] = true;
      if (bit_cast<Work>(limit) < kCloseShare * spreads_[a] + kCloseShare * spreads_[b]) close_pairs_[num_close_++] = a * kPlaces + b;
      else reaches_.limits[a][b % kSide] = reaches_.limits[b][a] = limit;
    });
    reaches_.share_out(places_, spreads_);
    num_live_ = 0;
    for (unsigned place = 0; place < kPlaces; ++place) {
      if (is_live[place]) live_[num_live_++] = place;
      else reaches_.reaches[place] = bit_cast<Work>(F::kMagnitude), std::fill_n(rows_[place], kStep, 0);
    }
    weigh_clients();
  }

  // By the inverse of the variance, so that a far client does not drag the centre.
  void weigh_clients() {
    if (!num_live_) return;
    const auto spread = [&](unsigned i) { return double(spreads_[live_[i]]); };
    unsigned best = 0;
    for (unsigned i = 0; i < num_live_; ++i) best = spread(i) < spread(best) ? i : best;
    double shares[kPlaces], total = 0;
    for (unsigned i = 0; i < num_live_; ++i) {
      // Clients with no spread may have no reach either, so one of them must be the centre exactly.
      const double ratio = spread(best) > 0 ? spread(best) / spread(i) : i == best;
      total += shares[i] = ratio > 0x1p-20 ? ratio * ratio : 0;
    }
    for (unsigned i = 0; i < num_live_; ++i) weights_[i] = shares[i] / total;
  }

  // read(i, column) gives a vector of the i-th live client.
  template <class Read>
  __attribute__((noinline)) void load(Read read) {
    for (unsigned first = 0; first < kStep; first += kHeld * kLanes) {
      Values centre[kHeld] = {};
      for (unsigned i = 0, num_live = num_live_; i < num_live; ++i) {
        Values* to = reinterpret_cast<Values*>(rows_[live_[i]] + first);
        const Work weight = weights_[i];
        Values values[kHeld];
        unrolled<kHeld>([&](int v) DIMKRUM_INLINE_LAMBDA { values[v] = read(i, first + v * kLanes); });
        unrolled<kHeld>([&](int v) DIMKRUM_INLINE_LAMBDA { to[v] = values[v], centre[v] += weight * values[v]; });
      }
      unrolled<kHeld>([&](int v) DIMKRUM_INLINE_LAMBDA { reinterpret_cast<Values*>(centre_ + first)[v] = centre[v]; });
    }
  }

  void take_step() {
    static constexpr auto kLists = list_functions(std::make_index_sequence<kSide / kUnit>());
    static constexpr auto kCompares = compare_functions(std::make_index_sequence<kSide / kUnit>());
    const auto width = [&](unsigned side) { return (places_.count[side] - 1) / kUnit; };
    unsigned num_outliers = 0;
    for (unsigned side = 0; side < places_.num_sides; ++side) num_outliers += (this->*kLists[width(side)])(side);
    if (num_outliers * 64 / kStep + num_close_ > num_pairs_ / 2) {
      compare_directly(all_pairs_, num_pairs_);
    } else {
      for (unsigned side = 0; side < places_.num_sides; ++side) (this->*kCompares[width(places_.other_side(side))])(side);
      if (num_close_) compare_directly(close_pairs_, num_close_);
    }
    prefetcher_.fetch_rest();
  }

  template <size_t... Index>
  static constexpr auto list_functions(std::index_sequence<Index...>) {
    return std::array{&OutlierScan::list_outliers<(Index + 1) * kUnit / kLanes>...};
  }
  template <size_t... Index>
  static constexpr auto compare_functions(std::index_sequence<Index...>) {
    return std::array{&OutlierScan::compare_outliers<(Index + 1) * kUnit / kLanes>...};
  }

  // A centre that is not finite makes outliers of its whole column, since NaN has the highest keys.
  template <int kVectors>
  unsigned list_outliers(unsigned side) {
    constexpr int kColumns = Transpose<Work>::kColumns;
    const Keys* reaches = reinterpret_cast<const Keys*>(reaches_.reaches + side * kSide);
    Prefetcher prefetcher = prefetcher_;
    unsigned count = 0;
    for (unsigned first = 0; first < kStep; first += kColumns) {
      uint64_t bits[kColumns] = {};
      Values centres[kColumns];
      unrolled<kColumns>([&](int c) DIMKRUM_INLINE_LAMBDA { centres[c] = centre_[first + c] - Values{}; });
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        Values columns[kColumns];
        Transpose<Work>::load(rows_[side * kSide + v * kLanes] + first, kStep, columns);
        const Keys reach = reaches[v];
        unrolled<kColumns>([&](int c) DIMKRUM_INLINE_LAMBDA {
          columns_[(first + c) * kVectors + v + side * kSideVectors] = columns[c];
          bits[c] |= uint64_t(simd::greater_bits(L::gaps(columns[c], centres[c]), reach)) << v * kLanes;
        });
        prefetcher.fetch_one();
      });
      unrolled<kColumns>([&](int c) DIMKRUM_INLINE_LAMBDA {
        outliers_[side][first + c] = bits[c], count += __builtin_popcountll(bits[c]);
      });
    }
    prefetcher_ = prefetcher;
    return count;
  }

  template <int kVectors>
  void compare_outliers(unsigned side) {
    const unsigned other = places_.other_side(side), first_place = side * kSide;
    Prefetcher prefetcher = prefetcher_;
    Queue outliers(outlier_room_), survivors(survivor_room_);
    for (unsigned column = 0; column < kStep; ++column) outliers.push(outliers_[side][column], column);
    // Of two outliers, the one at the earlier place takes their gap.
    const uint64_t if_same = other == side ? ~uint64_t{0} : 0, if_earlier = other < side ? ~uint64_t{0} : 0;
    const Values* columns = columns_ + other * kSideVectors;
    outliers.drain([&](unsigned column, unsigned member) DIMKRUM_INLINE_LAMBDA {
      const unsigned place = first_place + member;
      const Values own = rows_[place][column] - Values{};
      const Values* partners = columns + column * kVectors;
      const Keys* limits = reinterpret_cast<const Keys*>(reaches_.limits[place]);
      uint64_t bits = 0;
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        bits |= uint64_t(simd::greater_bits(L::gaps(own, partners[v]), limits[v])) << v * kLanes;
      });
      const uint64_t earlier = (if_same & ((uint64_t{1} << member) - 1)) | if_earlier;
      survivors.push(bits & ~(outliers_[other][column] & earlier), place * kStep + column);
      prefetcher.fetch_one();
    });
    survivors.drain([&, first_partner = other * kSide](unsigned tag, unsigned member) DIMKRUM_INLINE_LAMBDA {
      stage(tag / kStep, first_partner + member, tag % kStep);
      prefetcher.fetch_one();
    });
    prefetcher_ = prefetcher;
  }

  __attribute__((noinline)) void compare_directly(const uint16_t* pairs, unsigned count) {
    Prefetcher prefetcher = prefetcher_;
    Queue survivors(survivor_room_);
    for (unsigned i = 0; i < count; ++i) {
      const unsigned a = pairs[i] / kPlaces, b = pairs[i] % kPlaces;
      const Keys limit = L::all(limits_[a * kSide + b % kSide]);
      uint64_t bits = 0;
      unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        const Keys gaps = L::gaps(simd::load<Work>(rows_[a] + v * kLanes), simd::load<Work>(rows_[b] + v * kLanes));
        bits |= uint64_t(simd::greater_bits(gaps, limit)) << v * kLanes;
      });
      survivors.push(bits, pairs[i]);
      prefetcher.fetch_one();
    }
    prefetcher_ = prefetcher;
    survivors.drain([&](unsigned tag, unsigned column) DIMKRUM_INLINE_LAMBDA { stage(tag / kPlaces, tag % kPlaces, column); });
  }

  DIMKRUM_INLINE void stage(unsigned a, unsigned b, unsigned column) {
    const unsigned pair = pair_number(a, b), count = num_staged_[pair];
    staged_[pair][count] = gap_key(rows_[a][column], rows_[b][column]);
    num_staged_[pair] = count + 1;
    if (__builtin_expect(count + 1 == kStaged, 0)) publish(a, b);
  }

  __attribute__((noinline)) void publish(unsigned a, unsigned b) {
    const unsigned pair = pair_number(a, b), count = std::exchange(num_staged_[pair], 0);
    std::fill(staged_[pair] + count, staged_[pair] + ceil_div<unsigned>(count, kLanes) * kLanes, 0);
    Candidates candidates(*job_, index_of(a, b));
    candidates.add(staged_[pair], count);
    limits_[pair] = candidates.limit();
  }

  static constexpr unsigned kSideVectors = kStep * kSide / kLanes;
  alignas(kLineBytes) Work rows_[kPlaces][kStep];
  alignas(kLineBytes) Work centre_[kStep];
  Values columns_[2 * kSideVectors];
  uint64_t outliers_[2][kStep];
  CentreReaches<Work> reaches_;
  Work spreads_[kPlaces], weights_[kPlaces];
  uint16_t live_[kPlaces], num_staged_[kSide * kSide];
  uint16_t all_pairs_[kSide * kSide], close_pairs_[kSide * kSide];
  Key limits_[kSide * kSide];
  typename Queue::Entry outlier_room_[2 * kSide * kSide], survivor_room_[2 * kSide * kSide];
  alignas(kLineBytes) Key staged_[kSide * kSide][kStaged];
  const Job* job_;
  Tile tile_;
  Places places_;
  Prefetcher prefetcher_;
  unsigned num_live_, num_pairs_, num_close_;
};

template <class Work>
void scan_tiles(const Block& block, const Job& job, const Context& context) {
  const int64_t width = block.stop - block.start, widest = max_of(job.split, job.num_clients - job.split);
  const int tile_size = ceil_div<int64_t>(ceil_div(widest, ceil_div<int64_t>(widest, kSide)), 8) * 8;
  const int threads = threads_for((job.num_pairs / 8 + job.num_clients) * width, context);
  const int64_t num_tiles = job.num_tiles(tile_size);
  const int64_t balanced = ceil_div<int64_t>(width * num_tiles, threads > 1 ? 16 * threads : 1);
  const int64_t range = ceil_div<int64_t>(min_of(balanced, kRangeColumns), 1024) * 1024;
  const int64_t num_ranges = ceil_div(width, range), num_tasks = num_ranges * num_tiles;

  // Allocated out here, since an exception cannot leave a parallel region.
  const std::unique_ptr<OutlierScan<Work>[]> scans(new OutlierScan<Work>[threads]);
  std::vector<std::atomic<bool>> taken(num_tasks);
  // Changing tiles costs a visit to every pair, so each thread starts on a run of its own before it helps the next.
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    OutlierScan<Work>& scan = scans[thread];
    int64_t tile = -1;
    for (int64_t turn = 0; turn < num_tasks; ++turn) {
      const int64_t task = (thread * num_tasks / threads + turn) % num_tasks;
      if (taken[task].exchange(true, std::memory_order_relaxed)) continue;
      if (tile != task / num_ranges) {
        if (tile >= 0) scan.end();
        scan.begin(job, job.tile_at(tile = task / num_ranges, tile_size));
      }
      const int64_t first = block.start + task % num_ranges * range;
      dispatch_dtype(block.dtype, [&](auto stored) {
        if constexpr (sizeof stored <= sizeof(Work))
          scan.template run<decltype(stored)>(block, first, min_of(first + range, block.stop));
      });
    }
    if (tile >= 0) scan.end();
  }
}

}  // namespace

void scan_outliers(const Block& block, const Job& job, const Context& context) {
  dispatch_work(job, [&](auto work) { scan_tiles<decltype(work)>(block, job, context); });
}

}  // namespace dimkrum::topk
