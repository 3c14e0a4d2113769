// The one pass over the updates of many clients, at a cost that follows the survivors and not the pairs.
//
// A task is a tile of up to 64 x 64 clients over a range of columns, taken a step at a time:
//
//   load     copies the step, and takes a weighted mean of each column as its centre;
//   mark     transposes it, and marks the few values that lie beyond their client's reach (reaches.h);
//   compare  takes each such outlier against its whole column, and marks the gaps that pass their limits;
//   log      sends those gaps on their way to their pairs (survivors.h).
//
// These are separate loops because each is a long chain of operations, and a processor overlaps only a few at a time.
//
// A close pair is compared directly in every column. So are all pairs in a step that is crowded with outliers,
// which bounds the cost of any input.
#include "topk/cpu/outliers.h"

#include <atomic>
#include <memory>
#include <vector>

#include "common/transpose.h"
#include "topk/cpu/prefetcher.h"
#include "topk/cpu/reaches.h"
#include "topk/cpu/survivors.h"

namespace dimkrum::topk {
namespace {

using simd::kLineBytes;

constexpr int64_t kRangeColumns = 1 << 15;  // after which reaches catch up with the limits
constexpr unsigned kStep = 64;  // columns

template <class Work>
class OutlierScan : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;
  using Values = simd::Vec<Work>;

  static constexpr unsigned kStepVectors = kStep / kLanes, kHeld = min_of(kStepVectors, 8u);
  static constexpr unsigned kUnit = max_of(kLanes, 8);  // of the clients in a column
  static constexpr float kPairsPerOutlier = 2.5;  // whose direct comparison over a step costs as much
  static constexpr unsigned kLookEvery = 8;

 public:
  void begin(const Job& job, Tile tile) {
    places_ = Places::of(tile), num_pairs_ = 0;
    places_.for_each_pair([&](unsigned a, unsigned b) { all_pairs_[num_pairs_++] = {uint8_t(a), uint8_t(b)}; });
    survivors_.begin(job, places_);
  }

  template <class Stored>
  void run(const Block& block, const Job& job, int64_t first, int64_t last) {
    reaches_.decide(job, places_, survivors_.limits);
    for (unsigned place = 0; place < kPlaces; ++place)
      if (!reaches_.is_live[place]) std::fill_n(rows_[place], kStep, 0);
    block.for_each_run(first, last, [&](int64_t segment, int64_t offset, int64_t, int64_t count) {
      const Stored* rows[kPlaces];
      for (unsigned i = 0; i < reaches_.num_live; ++i)
        rows[i] = block.values<Stored>(segment, places_.client(reaches_.live[i])) + offset;
      for (int64_t at = 0; at < count; at += kStep) {
        aim_prefetcher(rows, at);
        if (at + kStep <= count)
          load([&rows, at](unsigned i, unsigned column) DIMKRUM_INLINE_LAMBDA {
            return simd::load<Work>(rows[i] + at + column);
          });
        else  // zeros fill the step, and their gaps pass no limit
          load([&, rest = count - at](unsigned i, unsigned column) {
            return column < rest ? simd::load_first<Work>(rows[i] + at + column, rest - column) : Values{};
          });
        take_step();
      }
    });
  }

  void end() { survivors_.end(); }

 private:
  template <class Stored>
  DIMKRUM_INLINE void aim_prefetcher(const Stored* const* rows, int64_t at) {
    constexpr unsigned kSteps = Prefetcher::kStretchBytes / (kStep * sizeof(Stored));
    const unsigned step = at / kStep % kSteps, num_lines = reaches_.num_live * Prefetcher::kLinesPerRow;
    if (step == 0)
      for (unsigned i = 0; i < reaches_.num_live; ++i)
        stretches_[i] = uintptr_t(rows[i] + at) + Prefetcher::kStretchBytes + kLineBytes - 1;
    prefetcher_ = {stretches_, step * num_lines / kSteps, (step + 1) * num_lines / kSteps};
  }

  // read(i, column) gives a vector of the i-th live client.
  template <class Read>
  __attribute__((noinline)) void load(Read read) {
    for (unsigned first = 0; first < kStep; first += kHeld * kLanes) {
      Values centre[kHeld] = {};
      for (unsigned i = 0, num_live = reaches_.num_live; i < num_live; ++i) {
        Values* to = reinterpret_cast<Values*>(rows_[reaches_.live[i]] + first);
        const Work weight = reaches_.weights[i];
        unrolled<kHeld>([&](int v) DIMKRUM_INLINE_LAMBDA { centre[v] += weight * (to[v] = read(i, first + v * kLanes)); });
      }
      unrolled<kHeld>([&](int v) DIMKRUM_INLINE_LAMBDA { simd::store_bytes(centre_ + first + v * kLanes, centre[v]); });
    }
  }

  void take_step() {
    // After a run of crowded steps, most are taken for crowded without a look.
    bool crowded = crowded_run_ >= kLookEvery && crowded_run_ % kLookEvery;
    if (!crowded) {
      unsigned num_outliers = 0;
      for (unsigned side = 0; side < places_.num_sides; ++side)
        with_vectors(side, [&](auto vectors) { num_outliers += mark_outliers<vectors()>(side); });
      crowded = kPairsPerOutlier * num_outliers + reaches_.num_close > num_pairs_;
    }
    crowded_run_ = crowded ? crowded_run_ + 1 : 0;
    if (crowded) {
      compare_directly(all_pairs_, num_pairs_);
    } else {
      for (unsigned side = 0; side < places_.num_sides; ++side) {
        unsigned count = list_outliers(side);
        with_vectors(places_.other_side(side), [&](auto vectors) { count = compare_outliers<vectors()>(side, count); });
        log_survivors(side, count);
      }
      if (reaches_.num_close) compare_directly(reaches_.close_pairs, reaches_.num_close);
    }
    prefetcher_.finish();
  }

  // Calls visit(the number of vectors in a column of that side), as a constant.
  template <unsigned kClients = kUnit, class Visit>
  DIMKRUM_INLINE void with_vectors(unsigned side, Visit visit) {
    if constexpr (kClients < kSide)
      if (places_.count[side] > kClients) return with_vectors<kClients + kUnit>(side, visit);
    visit(std::integral_constant<int, kClients / kLanes>());
  }

  // Transposes a side, and returns the number of its outliers. A centre that is not finite makes outliers of its
  // whole column, since NaN has the highest keys.
  template <int kVectors>
  __attribute__((noinline)) unsigned mark_outliers(unsigned side) {
    constexpr int kColumns = Transpose<Work>::kColumns;
    const Work *reaches = reaches_.reaches + side * kSide, *rows = &rows_[0][0] + side * kSide * kStep;
    Values* to = reinterpret_cast<Values*>(columns_[side]);
    uint64_t* marks = marks_[side];
    Prefetcher prefetcher = prefetcher_;
    unsigned count = 0;
    for (size_t first = 0; first < kStep; first += kColumns, to += kColumns * kSide / kLanes) {
      uint64_t bits[kColumns] = {};
      Values centres[kColumns];
      unrolled<kColumns>([&](int c) DIMKRUM_INLINE_LAMBDA { centres[c] = centre_[first + c] - Values{}; });
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        Values columns[kColumns];
        Transpose<Work>::load(rows + v * kLanes * kStep + first, kStep, columns);
        const Keys reach = simd::load_bytes<Keys>(reaches + v * kLanes);
        unrolled<kColumns>([&](int c) DIMKRUM_INLINE_LAMBDA {
          to[c * kSide / kLanes + v] = columns[c];
          bits[c] |= uint64_t(simd::greater_bits(L::gaps(columns[c], centres[c]), reach)) << v * kLanes;
        });
        prefetcher.take_turn();
      });
      unrolled<kColumns>([&](int c) DIMKRUM_INLINE_LAMBDA { count += __builtin_popcountll(marks[first + c] = bits[c]); });
    }
    prefetcher_ = prefetcher;
    return count;
  }

  // Names each outlier by its index in the side's columns.
  __attribute__((noinline)) unsigned list_outliers(unsigned side) {
    size_t count = 0;
    for (unsigned column = 0; column < kStep; ++column)
      count = for_each_bit(marks_[side][column], count, [&](size_t at, size_t member) DIMKRUM_INLINE_LAMBDA {
        outliers_[at] = column * kSide + member;
      });
    return count;
  }

  // Calls write(at, position) for each set bit, with `at` counting up, and returns its next value. It runs past
  // the last bit to a multiple of kAtOnce, since a loop of the true length would mispredict once a word.
  template <class Write>
  DIMKRUM_INLINE static size_t for_each_bit(uint64_t bits, size_t at, Write write) {
    constexpr int kAtOnce = 4;
    const size_t end = at + __builtin_popcountll(bits);
    do {
      unrolled<kAtOnce>([&](int i) DIMKRUM_INLINE_LAMBDA { write(at + i, simd::lowest_bit(bits)), bits &= bits - 1; });
    } while ((at += kAtOnce) < end);
    return end;
  }

  // Lists the outliers that have a surviving gap, which most do not, and returns their number.
  template <int kVectors>
  __attribute__((noinline)) unsigned compare_outliers(unsigned side, unsigned count) {
    const unsigned other = places_.other_side(side);
    const Work *own_columns = columns_[side], *partner_columns = columns_[other];
    const auto* limits = reaches_.limits + side * kSide;
    const uint64_t* marks = marks_[other];
    // Of two outliers, the one at the earlier place takes their gap.
    const uint64_t earlier_side = other < side ? ~uint64_t{0} : 0, same_side = other == side ? ~uint64_t{0} : 0;
    Prefetcher prefetcher = prefetcher_;
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      const size_t index = outliers_[i], member = index % kSide;
      const Values own = own_columns[index] - Values{};
      const Values* partners = reinterpret_cast<const Values*>(partner_columns + index - member);
      const Keys* limit = reinterpret_cast<const Keys*>(limits[member]);
      uint64_t bits = 0;
      unrolled<kVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
        bits |= uint64_t(simd::greater_bits(L::gaps(own, partners[v]), limit[v])) << v * kLanes;
      });
      const uint64_t earlier = earlier_side | (same_side & ((uint64_t{1} << member) - 1));
      bits &= ~(marks[index / kSide] & earlier);
      passed_[kept] = bits, passers_[kept] = index;
      kept += bits != 0;
      prefetcher.take_turn();
    }
    prefetcher_ = prefetcher;
    return kept;
  }

  __attribute__((noinline)) void log_survivors(unsigned side, unsigned count) {
    const Work *own_columns = columns_[side], *partner_columns = columns_[places_.other_side(side)];
    Prefetcher prefetcher = prefetcher_;
    for (size_t i = 0; i < count; ++i) {
      const size_t index = passers_[i], place = side * kSide + index % kSide, size = survivors_.size(place);
      const Work own = own_columns[index], *partners = partner_columns + index - index % kSide;
      auto& log = survivors_.logs[place];
      __builtin_prefetch(log.differences + size + kLineBytes / sizeof(Work), 1);
      survivors_.grow_to(place, for_each_bit(passed_[i], size, [&](size_t at, size_t partner) DIMKRUM_INLINE_LAMBDA {
        log.differences[at] = own - partners[partner], log.partners[at] = partner;
      }));
      prefetcher.take_turn();
    }
    prefetcher_ = prefetcher;
  }

  __attribute__((noinline)) void compare_directly(const PlacePair* pairs, unsigned count) {
    Prefetcher prefetcher = prefetcher_;
    for (const PlacePair *pair = pairs, *const end = pairs + count; pair != end;) {
      const size_t a = pair->a;
      Values own[kStepVectors];
      unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA { own[v] = simd::load<Work>(rows_[a] + v * kLanes); });
      for (; pair != end && pair->a == a; ++pair) {
        const size_t b = pair->b;
        const Keys limit = L::all(survivors_.limits[a * kSide + b % kSide]);
        const auto gaps = [&](int v) DIMKRUM_INLINE_LAMBDA {
          return L::gaps(own[v], simd::load<Work>(rows_[b] + v * kLanes));
        };
        Keys most{};
        unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA { most = max_of(most, gaps(v)); });
        prefetcher.take_turn();
        if (simd::greater_bits(most, limit)) log_pair(a, b);
      }
    }
    prefetcher_ = prefetcher;
  }

  __attribute__((noinline)) void log_pair(size_t a, size_t b) {
    const Keys limit = L::all(survivors_.limits[a * kSide + b % kSide]);
    auto& log = survivors_.logs[a];
    size_t size = survivors_.size(a);
    memset(log.partners + size, b % kSide, kStep);
    unrolled<kStepVectors>([&](int v) DIMKRUM_INLINE_LAMBDA {
      const Keys gaps = L::gaps(simd::load<Work>(rows_[a] + v * kLanes), simd::load<Work>(rows_[b] + v * kLanes));
      size += simd::compress(log.differences + size, Values(gaps), simd::greater_bits(gaps, limit));
    });
    survivors_.grow_to(a, size);
  }

  alignas(kLineBytes) Work rows_[kPlaces][kStep];
  alignas(kLineBytes) Work columns_[2][(kStep + 1) * kSide] = {};  // `for_each_bit` reads past the last
  alignas(kLineBytes) Work centre_[kStep];
  uint64_t marks_[2][kStep], passed_[kStep * kSide];
  uint32_t outliers_[(kStep + 1) * kSide], passers_[kStep * kSide];
  CentreReaches<Work> reaches_;
  PlacePair all_pairs_[kSide * kSide];
  Survivors<Work> survivors_;
  Places places_;
  Prefetcher prefetcher_;
  uintptr_t stretches_[kPlaces];
  unsigned num_pairs_, crowded_run_ = 0;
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
          scan.template run<decltype(stored)>(block, job, first, min_of(first + range, block.stop));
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
