// The one pass over the updates, for brackets that are open above. two_sided.cuh has the other.
//
// A thread holds a few columns of a tile of clients in registers and tests all their pairs. Columns
// with a survivor wait in the warp's queue. When that is full, each lane searches it for one pair, so that all lanes
// have work. Survivors are staged in shared memory, and reach the candidates once for each thread block.
//
// Lanes load neighbouring scalars, so rows need no alignment and the loads still coalesce.
#include "topk/cuda/keys.cuh"
#include "topk/cuda/two_sided.cuh"

namespace dimkrum::topk {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kMaxPairs = 64, kLineBytes = 128;
constexpr unsigned kTieBatch = 128, kEnoughTies = 1u << 31;

// kSize clients on each side of a tile, and kValues columns of each in a thread.
template <class WorkType, int Size, int Values, int BlocksPerMultiprocessor>
struct Shape {
  using Work = WorkType;
  static constexpr int kSize = Size, kValues = Values * 4 / sizeof(Work), kResident = BlocksPerMultiprocessor;
  static constexpr bool kOneTile = Size != 8;
  static constexpr int kPairs = kOneTile ? Size * (Size - 1) / 2 : Size * Size, kRows = kOneTile ? Size : 2 * Size;
  static constexpr int kChunk = kValues * kWarp, kQueued = 128 / sizeof(Work);
  static constexpr int kStaged = (kOneTile ? 512 : 320) / sizeof(Work);  // what 48 KiB of shared memory leave
};

template <class S>
struct TileState {
  using Work = typename S::Work;
  using Key = KeyOf<Work>;
  alignas(16) Work limits[kWarps][kMaxPairs];       // a gap survives unless it is less
  alignas(16) uintptr_t origins[kWarps][S::kRows];  // where column 0 would be, in the warp's segment
  alignas(16) Work queues[kWarps][S::kRows][S::kQueued + 16 / sizeof(Work)];  // padded, to spread rows over banks
  Key lows[S::kPairs], staged[S::kPairs][S::kStaged];
  int index[S::kPairs];
  bool usable[S::kPairs];  // at the start
  uint8_t row_a[S::kPairs], row_b[S::kPairs];
  unsigned num_staged[S::kPairs], ties[S::kPairs];
  int64_t first_slot[S::kPairs];
};

template <class S, bool kDiagonal>
class TileScan {
  using Work = typename S::Work;
  using Key = KeyOf<Work>;
  static constexpr int kSize = S::kSize, kValues = S::kValues;
  static constexpr int kRows = kDiagonal ? kSize : 2 * kSize, kPairs = kDiagonal ? kSize * (kSize - 1) / 2 : kSize * kSize;
  static constexpr unsigned kAllRows = (1u << kRows) - 1;
  using Columns = Work[kRows][kValues];

 public:
  __device__ TileScan(const Block& block, const Job& job, const CudaSettings& settings, Tile tile, TileState<S>& state)
      : block_(block), job_(job), settings_(settings), tile_(tile), state_(state) {}

  // Neighbouring chunks go to different thread blocks, since large gaps come in runs.
  __device__ __forceinline__ void run(int share, int num_shares) {
    const int64_t step = int64_t(num_shares) * kWarps * S::kChunk;
    int64_t first = block_.start + (int64_t(warp()) * num_shares + share) * S::kChunk;
    // Memory would be idle while the pairs are bracketed.
    if (first < block_.stop) enter_segment_of(first);
    for (int chunk = 0; chunk < settings_.early_chunks; ++chunk) prefetch_chunk(first + chunk * step);
    wait_for_previous_kernel();
    begin();
    for (; first < block_.stop; first += step)
      for (int64_t column = first, last = min_of(first + S::kChunk, block_.stop); column < last;) {
        if (column >= segment_stop_) enter_segment_of(column);
        if (settings_.chunks_ahead) prefetch_chunk(first + settings_.chunks_ahead * step);
        const int count = min_of(last, segment_stop_) - column;
        Columns values;
        load_columns(column, count, values);
        enqueue_survivors(values);
        column += count;
      }
    end();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int warp() { return threadIdx.x / kWarp; }

  __device__ bool has_row(int row) const { return row < kSize ? row < tile_.num_rows : row - kSize < tile_.num_partners; }
  __device__ int client_of(int row) const {
    return !has_row(row) ? tile_.first_row : row < kSize ? tile_.first_row + row : tile_.first_partner + row - kSize;
  }

  __device__ __forceinline__ void begin() {
    if (const int number = threadIdx.x; number < kPairs) {
      const Pair rows = kDiagonal ? triangle_pair(number, kSize) : Pair{number / kSize, kSize + number % kSize};
      const bool exists = has_row(rows.i) && has_row(rows.j);
      const int index = exists ? job_.pair_index(client_of(rows.i), client_of(rows.j)) : 0;
      const Record<Work>& record = job_.record<Work>(index);
      const Key low = record.low;
      const bool counts_ties = low > 0 && __ldcg(&record.at_low) < job_.k;
      const bool usable = state_.usable[number] = exists && !__ldcg(&record.nonfinite);
      for (int owner = 0; owner < kWarps; ++owner)
        state_.limits[owner][number] = bit_cast<Work>(usable ? Key(low + !counts_ties) : Format<Work>::kInfinity);
      state_.lows[number] = low, state_.index[number] = index;
      state_.row_a[number] = rows.i, state_.row_b[number] = rows.j;
      state_.num_staged[number] = state_.ties[number] = 0;
    }
    __syncthreads();
    for (int number = lane(); number < kPairs; number += kWarp) alive_ |= unsigned(state_.usable[number]) << number / kWarp;
    find_live_rows();
  }

  __device__ __forceinline__ void find_live_rows() {
    unsigned rows = 0;
    for (int number = lane(); number < kPairs; number += kWarp)
      if (is_alive(number)) rows |= 1u << state_.row_a[number] | 1u << state_.row_b[number];
    live_rows_ = warp_reduce(rows, [](unsigned x, unsigned y) { return x | y; });
  }

  __device__ bool is_alive(int number) const { return alive_ >> number / kWarp & 1; }

  __device__ __forceinline__ int stored_bytes() const {
    int bytes;
    dispatch_stored<Work>(block_.dtype, [&](auto stored) { bytes = sizeof stored; });
    return bytes;
  }

  __device__ __forceinline__ void enter_segment_of(int64_t column) {
    segment_ = block_.find_segment(column, segment_);
    segment_stop_ = block_.segment_stop(segment_);
    __syncwarp();
    if (lane() < kRows) {
      const auto address = reinterpret_cast<uintptr_t>(block_.values<void>(segment_, client_of(lane())));
      state_.origins[warp()][lane()] = address - block_.segment_start(segment_) * stored_bytes();
    }
    __syncwarp();
  }

  // Only within the warp's segment, since no other's addresses are at hand.
  __device__ __forceinline__ void prefetch_chunk(int64_t column) const {
    if (column + S::kChunk > segment_stop_) return;
    const int bytes = stored_bytes();
    if (const int row = lane() / 2; row < kRows)
      for (int offset = lane() % 2 * kLineBytes; offset < S::kChunk * bytes; offset += 2 * kLineBytes)
        prefetch(state_.origins[warp()][row] + column * bytes + offset);
  }

  // This lane's share of `count` columns. The rest are zero, and zeros never survive.
  __device__ __forceinline__ void load_columns(int64_t first, int count, Columns& values) const {
    dispatch_stored<Work>(block_.dtype, [&](auto stored) {
      const auto load_rows = [&](int available, unsigned rows) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const uintptr_t address = state_.origins[warp()][row] + (first + lane()) * sizeof stored;
          const auto* from = reinterpret_cast<const decltype(stored)*>(address);
#pragma unroll
          for (int v = 0; v < kValues; ++v)
            values[row][v] = v * kWarp < available && rows >> row & 1 ? load(from + v * kWarp) : 0;
        }
      };
      // Rows without a live pair are left out, or a client's NaNs would send every column to the queue.
      if (count == S::kChunk && live_rows_ == kAllRows) load_rows(S::kChunk, kAllRows);
      else load_rows(count - lane(), live_rows_);
    });
  }

  __device__ __forceinline__ void enqueue_survivors(const Columns& values) {
    bool survives[kValues] = {};
    int number = 0;
#pragma unroll
    for (int a = 0; a < kSize; ++a)
#pragma unroll
      for (int b = kDiagonal ? a + 1 : kSize; b < kRows; ++b, ++number) {
        const Work limit = state_.limits[warp()][number];
#pragma unroll
        for (int v = 0; v < kValues; ++v) survives[v] |= !(fabs(values[a][v] - values[b][v]) < limit);  // NaN too
      }

    int places[kValues], total = num_queued_;
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      const unsigned lanes = __ballot_sync(kAllLanes, survives[v]);
      places[v] = survives[v] ? total + __popc(lanes & ((1u << lane()) - 1)) : -1;
      total += __popc(lanes);
    }
    if (total == num_queued_) return;
    for (;; total -= S::kQueued) {
#pragma unroll
      for (int v = 0; v < kValues; ++v) {
        if (unsigned(places[v]) < S::kQueued) {
#pragma unroll
          for (int row = 0; row < kRows; ++row) state_.queues[warp()][row][places[v]] = values[row][v];
        }
        places[v] -= S::kQueued;
      }
      if (total < S::kQueued) break;
      search_queue();
    }
    num_queued_ = total;
  }

  __device__ __forceinline__ void search_queue() {
    const unsigned was_alive = alive_;
    __syncwarp();
#pragma unroll 1
    for (int number = lane(); number < kPairs; number += kWarp)
      if (is_alive(number)) search_for_pair(number);
    __syncwarp();
    if (__any_sync(kAllLanes, alive_ != was_alive)) find_live_rows();
  }

  __device__ __forceinline__ void search_for_pair(int number) {
    const auto &a = state_.queues[warp()][state_.row_a[number]], &b = state_.queues[warp()][state_.row_b[number]];
    const Key low = state_.lows[number];
    unsigned places = 0, ties = 0;
#pragma unroll
    for (int place = 0; place < S::kQueued; ++place) {
      const Work gap = fabs(a[place] - b[place]);
      if (!(gap <= bit_cast<Work>(low))) places |= 1u << place;
      if (gap == bit_cast<Work>(low)) ++ties;
    }
    Work& limit = state_.limits[warp()][number];
    if (ties && low && count_ties(number, ties)) limit = bit_cast<Work>(Key(low + 1));
    if (places && stage(number, a, b, places) >= Format<Work>::kInfinity) {
      record(number).nonfinite = 1;
      alive_ &= ~(1u << number / kWarp), limit = INFINITY;
    }
  }

  __device__ Record<Work>& record(int number) const { return job_.record<Work>(state_.index[number]); }

  // Keeps the gaps at the set bits of `places`, and returns the largest. What the stage cannot hold goes straight on.
  __device__ __forceinline__ Key stage(int number, const Work* a, const Work* b, unsigned places) {
    Key largest = 0;
    const auto take_next = [&] {
      const int place = __ffs(places) - 1;
      const Key key = gap_key(a[place], b[place]);
      places &= places - 1, largest = max_of(largest, key);
      return key;
    };
    for (unsigned slot = atomicAdd(&state_.num_staged[number], __popc(places)); places && slot < S::kStaged; ++slot)
      state_.staged[number][slot] = take_next();
    if (places)
      for (int64_t at = add_atomically(record(number).between, __popc(places)); places; ++at)
        if (const Key key = take_next(); at < job_.capacity) job_.keys<Work>(state_.index[number])[at] = key;
    return largest;
  }

  // Returns whether the pair has K ties. They prove all that ties can, so later ones need not survive.
  __device__ __forceinline__ bool count_ties(int number, unsigned ties) {
    const unsigned earlier = atomicAdd(&state_.ties[number], ties);
    if (earlier & kEnoughTies) return true;
    if (earlier % kTieBatch + ties < kTieBatch) return false;
    if (add_atomically(record(number).at_low, kTieBatch) + kTieBatch < job_.k) return false;
    atomicOr(&state_.ties[number], kEnoughTies);
    return true;
  }

  __device__ __forceinline__ void end() {
    if (num_queued_) {
      if (num_queued_ <= lane() && lane() < S::kQueued)
        for (int row = 0; row < kRows; ++row) state_.queues[warp()][row][lane()] = 0;
      search_queue();
    }
    __syncthreads();
    if (const int number = threadIdx.x; number < kPairs) {
      const unsigned staged = min(state_.num_staged[number], S::kStaged), ties = state_.ties[number] % kTieBatch;
      if (ties) add_atomically(record(number).at_low, ties);
      if (staged) state_.first_slot[number] = add_atomically(record(number).between, staged);
    }
    __syncthreads();
    for (int number = warp(); number < kPairs; number += kWarps)
      for (unsigned slot = lane(); slot < min(state_.num_staged[number], S::kStaged); slot += kWarp)
        if (const int64_t at = state_.first_slot[number] + slot; at < job_.capacity)
          job_.keys<Work>(state_.index[number])[at] = state_.staged[number][slot];
  }

  const Block& block_;
  const Job& job_;
  const CudaSettings& settings_;
  const Tile tile_;
  TileState<S>& state_;
  int64_t segment_ = 0, segment_stop_ = 0;  // the warp's
  int num_queued_ = 0;                      // the warp's
  unsigned live_rows_ = 0;                  // the warp's: a bit for each row with a live pair
  unsigned alive_ = 0;                      // a bit for each of this lane's pairs that exists and is finite so far
};

// Tiles vary fastest in the grid, so those that run together share their columns through L2.
template <class S>
__global__ void __launch_bounds__(kThreads, S::kResident)
    scan_one_sided(const __grid_constant__ BlockArgument argument, Job job, CudaSettings settings, int num_tiles, int num_shares) {
  __shared__ TileState<S> state;
  admit_next_kernel();
  const Block block = argument.unpack();
  const int share = blockIdx.x / num_tiles;
  const Tile tile = job.tile_at(blockIdx.x % num_tiles, S::kSize);
  if (S::kOneTile || tile.diagonal()) TileScan<S, true>(block, job, settings, tile, state).run(share, num_shares);
  else if constexpr (!S::kOneTile) TileScan<S, false>(block, job, settings, tile, state).run(share, num_shares);
}

template <class S>
void launch_one_sided(const Block& block, const Job& job, CudaSettings settings, const Launcher& launcher) {
  const int64_t width = block.stop - block.start, num_tiles = job.num_tiles(S::kSize);
  // Whole waves of blocks, and enough that each block's survivors, about 2/3 of capacity, fit its stage.
  const int64_t wave = launcher.multiprocessors() * S::kResident, roomy = double(job.capacity) * width / job.d / S::kStaged + 1;
  const int64_t waves = max_of<int64_t>(ceil_div(roomy * num_tiles, wave), settings.least_waves);
  const int64_t num_shares = min_of(waves * wave / num_tiles, ceil_div<int64_t>(width, kWarps * S::kChunk));
  if (!S::kOneTile) settings.early_chunks = settings.chunks_ahead = 0;  // arithmetic limits these, and not memory
  launcher.launch_early(scan_one_sided<S>, num_tiles * num_shares, kThreads, BlockArgument(block), job, settings, num_tiles,
                        num_shares);
}

}  // namespace

void scan(const Block& block, const Job& job, const Context& context) {
  dispatch_work(job, [&](auto work) {
    using Work = decltype(work);
    const Launcher launcher(context);
    if (job.two_sided()) {
      launch_two_sided<Work>(block, job, launcher);
    } else if (job.split || job.num_clients > 10) {
      launch_one_sided<Shape<Work, 8, 4, 2>>(block, job, context.settings, launcher);
    } else if (job.num_clients > 4) {
      launch_one_sided<Shape<Work, 10, 4, 3>>(block, job, context.settings, launcher);
    } else {
      launch_one_sided<Shape<Work, 4, 8, 3>>(block, job, context.settings, launcher);
    }
  });
}

}  // namespace dimkrum::topk
