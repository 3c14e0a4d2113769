// Weighted sums of rows in float64, with noise. One pass over the rows that have a weight.
//
// A warp takes a group of 128 columns, which share 32 counters of the generator, or the piece of it in one segment.
// A thread holds the four columns of one counter, 32 apart. Lanes load neighbouring scalars, so rows need no alignment.
#include <cfloat>

#include "columns/columns.h"
#include "common/cuda/device.cuh"
#include "common/cuda/launch.cuh"

namespace dimkrum::columns {
namespace {

constexpr int kValues = 4, kGroup = kValues * kWarp, kMostThreads = 128;

// Rounded to nearest, within the finite range; 16-bit types by way of float32.
__device__ inline float narrow(double value, float largest) { return fmaxf(fminf(float(value), largest), -largest); }
__device__ inline double encode(double value, double) { return fmax(fmin(value, DBL_MAX), -DBL_MAX); }
__device__ inline float encode(double value, float) { return narrow(value, FLT_MAX); }
__device__ inline Float16 encode(double value, Float16) { return {__half_as_ushort(__float2half_rn(narrow(value, 65504)))}; }
__device__ inline BFloat16 encode(double value, BFloat16) {
  const uint32_t bits = bit_cast<uint32_t>(narrow(value, 0x1.fep127f));
  return {uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// The draws of this thread's columns, as standard_normal() in dimkrum/ops/columns/reference.py defines them.
__device__ __forceinline__ void draw_normal(uint64_t seed, int64_t group, float (&draws)[kValues]) {
  const uint64_t counter = group * kWarp + threadIdx.x % kWarp;
  uint32_t a = counter, b = counter >> 32, c = 0, d = 0;
#pragma unroll
  for (uint32_t round = 0; round < 10; ++round) {  // Philox4x32-10
    const uint64_t first = uint64_t(a) * 0xD2511F53, second = uint64_t(c) * 0xCD9E8D57;
    a = uint32_t(second >> 32) ^ b ^ (uint32_t(seed) + round * 0x9E3779B9), b = second;
    c = uint32_t(first >> 32) ^ d ^ (uint32_t(seed >> 32) + round * 0xBB67AE85), d = first;
  }
  const auto box_muller = [&](uint32_t size, uint32_t phase, int v) {
    const float radius = sqrtf(-2 * logf(float(size >> 1 | 1) * 0x1p-31f));
    float sine, cosine;
    sincospif(float(int32_t(phase)) * 0x1p-31f, &sine, &cosine);
    draws[v] = radius * cosine, draws[v + 1] = radius * sine;
  };
  box_muller(a, b, 0);
  box_muller(c, d, 2);
}

// A row of a sum, and where the warp's first column lies in it.
struct Term {
  uintptr_t address;
  double weight;
};

// Four columns' sums. Deviations are taken from the first row: it is one of the sample, so the variance barely cancels.
template <class Stored, bool kWithSpread>
struct Sums {
  static constexpr int kInFlight = (kWithSpread ? 6 : 10) / (sizeof(Stored) == 8 ? 2 : 1);  // what the registers hold
  double totals[kValues] = {}, origins[kValues] = {}, deviations[kValues] = {}, squares[kValues] = {};

  // Columns that are not `inside` count as zero. Finding a term costs more than adding it, so each lane finds one.
  template <class FindTerm>
  __device__ __forceinline__ void add(int count, FindTerm find_term, const bool (&inside)[kValues], Term (&shared)[kInFlight]) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int batch = 0; batch < count; batch += kInFlight) {
      // A short batch reads its last row again, since branches would keep the loads from overlapping.
      __syncwarp();
      if (lane < kInFlight) shared[lane] = find_term(min(batch + lane, count - 1));
      __syncwarp();
      decltype(widen(Stored{})) values[kInFlight][kValues];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        // Added as an integer, or nvcc would compute an address for each of the four loads.
        const Stored* from = reinterpret_cast<const Stored*>(shared[i].address + lane * sizeof(Stored));
#pragma unroll
        for (int v = 0; v < kValues; ++v) values[i][v] = inside[v] ? load(from + v * kWarp) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (batch + i >= count) break;
        const double weight = shared[i].weight;
#pragma unroll
        for (int v = 0; v < kValues; ++v) {
          const double value = values[i][v];
          totals[v] = fma(weight, value, totals[v]);
          if constexpr (kWithSpread) {
            if (i == 0 && batch == 0) origins[v] = value;
            const double deviation = value - origins[v];
            deviations[v] += deviation, squares[v] = fma(deviation, deviation, squares[v]);
          }
        }
      }
    }
  }
};

struct SumJob {
  Table table;  // the terms' bounds, rows and weights, then the noise's `reaches` if it has any
  int num_sums, num_terms;
  bool has_reaches;
  double scale, share, unbiased;  // of the noise; 1 / rows and 1 / (rows - 1), for its spread
  uint64_t seed;
};

// A piece is the part of a group that lies in one segment. Its number is the group's plus the segment's,
// which rises from each piece to the next.
__device__ __forceinline__ int segment_of_piece(const Block& block, int64_t piece) {
  int low = 0;
  for (int high = block.num_segments - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (uint64_t(block.segment_start(middle)) / kGroup + middle <= piece) low = middle;
    else high = middle - 1;
  }
  return low;
}

template <class Stored, bool kWithSpread>
__global__ void __launch_bounds__(kMostThreads, 5) add_rows(const __grid_constant__ BlockArgument argument,
                                                            const __grid_constant__ SumJob job, Output out, int32_t* alarm) {
  __shared__ Term terms_by_warp[kMostThreads / kWarp][Sums<Stored, kWithSpread>::kInFlight];
  const Block block = argument.unpack();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, sum = blockIdx.x % job.num_sums;  // sums share columns in L2
  const int64_t piece = block.start / kGroup + int64_t(blockIdx.x / job.num_sums) * (blockDim.x / kWarp) + warp;
  const int segment = segment_of_piece(block, piece);
  const int64_t group = piece - segment, base = group * kGroup;
  const int64_t offset = base - block.segment_start(segment), left = block.segment_stop(segment) - base;
  if (left <= 0) return;
  const int64_t *bounds = job.table.words(), *all_rows = bounds + job.num_sums + 1, *reaches = all_rows + 2 * job.num_terms;
  const int first_term = bounds[sum], count = bounds[sum + 1] - first_term;
  const int from = -min_of<int64_t>(offset, 0), until = min_of<int64_t>(left, kGroup);
  bool inside[kValues];
#pragma unroll
  for (int v = 0; v < kValues; ++v) inside[v] = from <= lane + v * kWarp && lane + v * kWarp < until;
  const auto find_term = [&](int term) {
    const int64_t* row = all_rows + (first_term + term);
    return Term{reinterpret_cast<uintptr_t>(block.values<Stored>(segment, *row)) + offset * sizeof(Stored),
                bit_cast<double>(int64_t(row[job.num_terms]))};
  };
  Sums<Stored, kWithSpread> sums;
  sums.add(count, find_term, inside, terms_by_warp[warp]);

  bool finite = true;
#pragma unroll
  for (const double total : sums.totals) finite &= fabs(total) <= DBL_MAX;
  if (alarm && !finite) *alarm = 1;
  if (job.scale != 0 && (!job.has_reaches || reaches[segment])) {
    float draws[kValues];
    draw_normal(job.seed, group, draws);
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      double noise = job.scale * draws[v];
      if constexpr (kWithSpread)
        noise *= sqrt(fmax((sums.squares[v] - sums.deviations[v] * sums.deviations[v] * job.share) * job.unbiased, 0.0));
      sums.totals[v] += noise;
    }
  }
  Stored* const to = static_cast<Stored*>(out.values) + (sum * out.stride + base + lane - block.start);
#pragma unroll
  for (int v = 0; v < kValues; ++v)
    if (inside[v]) to[v * kWarp] = encode(sums.totals[v], Stored{});
}

}  // namespace

void queue_weighted_sums(const Block& block, const Terms& terms, const Noise& noise, Buffer<const void> uploaded,
                         const Output& out, Buffer<int32_t> alarm, const Context& context) {
  const int threads = context.settings.sum_threads;
  if (threads % kWarp || threads < kWarp || threads > kMostThreads)
    throw std::invalid_argument("sum_threads must be a multiple of 32 up to 128");
  const int num_terms = terms.bounds[terms.num_sums];
  const int64_t num_pieces = ceil_div<int64_t>(block.stop, kGroup) - block.start / kGroup + block.num_segments - 1;
  SumJob job{Table(uploaded.values), int(terms.num_sums), num_terms, noise.reaches != nullptr, noise.scale,
             1.0 / num_terms, 1.0 / (num_terms - 1), noise.seed};
  job.table.append(terms.bounds, terms.num_sums + 1);
  job.table.append(terms.rows, num_terms);
  job.table.append(terms.weights, num_terms);
  if (noise.reaches) job.table.append(noise.reaches, block.num_segments);

  const auto kernel_for = [&](auto stored) {
    return noise.scale != 0 && noise.adaptive ? add_rows<decltype(stored), true> : add_rows<decltype(stored), false>;
  };
  const auto kernel = block.dtype == Dtype::kFloat32    ? kernel_for(float{})
                      : block.dtype == Dtype::kFloat16  ? kernel_for(Float16{})
                      : block.dtype == Dtype::kBFloat16 ? kernel_for(BFloat16{})
                                                        : kernel_for(double{});
  const int64_t blocks = terms.num_sums * ceil_div<int64_t>(num_pieces, threads / kWarp);
  Launcher(context).launch(kernel, blocks, threads, BlockArgument(block), job, out, alarm.values);
}

}  // namespace dimkrum::columns
