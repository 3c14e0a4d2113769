// Weighted sums of rows in float64, with noise. One pass over the rows that have a weight.
//
// A warp takes a group of 128 columns, which share 32 counters of the generator. A thread holds four neighbouring
// columns, and reads them in loads as wide as each row's alignment allows.
#include <cfloat>

#include "columns/columns.h"
#include "common/cuda/device.cuh"
#include "common/cuda/launch.cuh"

namespace dimkrum::columns {
namespace {

constexpr int kRun = 4, kGroup = kRun * kWarp, kRowsInFlight = 6, kMostThreads = 256;

template <class Stored>
struct alignas(min_of<size_t>(kRun * sizeof(Stored), 16)) Run {
  Stored values[kRun];
};

template <class Piece, class Stored>
__device__ __forceinline__ Run<Stored> load_in_pieces(const Stored* from) {
  Piece pieces[sizeof(Run<Stored>) / sizeof(Piece)];
#pragma unroll
  for (size_t i = 0; i < sizeof pieces / sizeof *pieces; ++i) pieces[i] = __ldg(reinterpret_cast<const Piece*>(from) + i);
  return bit_cast<Run<Stored>>(pieces);
}

// The lanes' addresses have the same alignment, so the branches are uniform.
template <class Stored>
__device__ __forceinline__ Run<Stored> load_run(const Stored* from) {
  const auto address = reinterpret_cast<uintptr_t>(from);
  if constexpr (sizeof(Stored) >= 4)
    if (address % 16 == 0) return load_in_pieces<uint4>(from);
  if (sizeof(Stored) == 8 || address % 8 == 0) return load_in_pieces<uint2>(from);
  if (sizeof(Stored) == 4 || address % 4 == 0) return load_in_pieces<uint32_t>(from);
  return load_in_pieces<uint16_t>(from);
}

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
// A counter's four draws lie 32 columns apart, so the warp exchanges them through `shared`.
__device__ __forceinline__ Run<float> draw_normal(uint64_t seed, int64_t group, Run<float> (&shared)[kWarp]) {
  const int lane = threadIdx.x % kWarp;
  const uint64_t counter = group * kWarp + lane;
  uint32_t a = counter, b = counter >> 32, c = 0, d = 0;
#pragma unroll
  for (uint32_t round = 0; round < 10; ++round) {  // Philox4x32-10
    const uint64_t first = uint64_t(a) * 0xD2511F53, second = uint64_t(c) * 0xCD9E8D57;
    a = uint32_t(second >> 32) ^ b ^ (uint32_t(seed) + round * 0x9E3779B9), b = second;
    c = uint32_t(first >> 32) ^ d ^ (uint32_t(seed >> 32) + round * 0xBB67AE85), d = first;
  }
  const auto box_muller = [&](uint32_t size, uint32_t phase, int column) {
    const float radius = sqrtf(-2 * logf(float(size >> 1 | 1) * 0x1p-31f));
    float sine, cosine;
    sincospif(float(int32_t(phase)) * 0x1p-31f, &sine, &cosine);
    shared[column / kRun].values[column % kRun] = radius * cosine;
    shared[(column + kWarp) / kRun].values[column % kRun] = radius * sine;
  };
  __syncwarp();
  box_muller(a, b, lane);
  box_muller(c, d, lane + 2 * kWarp);
  __syncwarp();
  return shared[lane];
}

// Four columns' sums. Deviations are taken from the first row: it is one of the sample, so the variance barely cancels.
template <bool kWithSpread>
struct Sums {
  double totals[kRun] = {}, origins[kRun] = {}, deviations[kRun] = {}, squares[kRun] = {};

  // read(row) gives a Run.
  template <int kInFlight, class Read>
  __device__ __forceinline__ void add(const int64_t* rows, const int64_t* weight_bits, int count, Read read) {
    for (int batch = 0; batch < count; batch += kInFlight) {
      decltype(read(0)) runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (batch + i < count) runs[i] = read(rows[batch + i]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (batch + i >= count) break;
        const double weight = bit_cast<double>(int64_t(weight_bits[batch + i]));
#pragma unroll
        for (int v = 0; v < kRun; ++v) {
          const double value = widen(runs[i].values[v]);
          totals[v] = fma(weight, value, totals[v]);
          if constexpr (kWithSpread) {
            if (batch + i == 0) origins[v] = value;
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
  int64_t first_group, num_groups;
  int turns;  // groups for each warp
};

template <class Stored, bool kWithSpread>
__global__ void __launch_bounds__(kMostThreads, 3) add_rows(const __grid_constant__ BlockArgument argument,
                                                            const __grid_constant__ SumJob job, Output out, int32_t* alarm) {
  __shared__ Run<float> draws_by_warp[kMostThreads / kWarp][kWarp];
  const Block block = argument.unpack();
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, sum = blockIdx.x % job.num_sums;  // sums share columns in L2
  const int64_t *bounds = job.table.words(), *all_rows = bounds + job.num_sums + 1, *reaches = all_rows + 2 * job.num_terms;
  const int64_t *rows = all_rows + bounds[sum], *weights = rows + job.num_terms;
  const int count = bounds[sum + 1] - bounds[sum];

  int64_t segment = 0, index = int64_t(blockIdx.x / job.num_sums) * job.turns * warps + warp;
  for (int turn = 0; turn < job.turns && index < job.num_groups; ++turn, index += warps) {
    const int64_t group = job.first_group + index, base = group * kGroup, column = base + threadIdx.x % kWarp * kRun;
    Stored* const to = static_cast<Stored*>(out.values) + (sum * out.stride + column - block.start);
    Run<float> draws{};
    if (job.scale != 0) draws = draw_normal(job.seed, group, draws_by_warp[warp]);
    if (base >= block.segment_stop(segment)) segment = block.find_segment(base, segment);

    for (;; ++segment) {
      const int64_t start = block.segment_start(segment), stop = block.segment_stop(segment);
      const bool whole = start <= base && base + kGroup <= stop;
      const auto inside = [&](int v) { return start <= column + v && column + v < stop; };
      const auto values_of = [&](int64_t row) { return block.values<Stored>(segment, row) + (column - start); };
      Sums<kWithSpread> sums;
      if (whole) {
        sums.template add<sizeof(Stored) == 8 ? kRowsInFlight / 2 : kRowsInFlight>(
            rows, weights, count, [&](int64_t row) { return load_run(values_of(row)); });
      } else {
        sums.template add<1>(rows, weights, count, [&](int64_t row) {
          Run<Stored> run{};
#pragma unroll
          for (int v = 0; v < kRun; ++v)
            if (inside(v)) run.values[v] = values_of(row)[v];
          return run;
        });
      }

      const bool noisy = job.scale != 0 && (!job.has_reaches || reaches[segment]);
      Run<Stored> results;
#pragma unroll
      for (int v = 0; v < kRun; ++v) {
        double total = sums.totals[v];
        if (alarm && !(fabs(total) <= DBL_MAX)) *alarm = 1;
        if (noisy) {
          double noise = job.scale * draws.values[v];
          if constexpr (kWithSpread)
            noise *= sqrt(fmax((sums.squares[v] - sums.deviations[v] * sums.deviations[v] * job.share) * job.unbiased, 0.0));
          total += noise;
        }
        results.values[v] = encode(total, Stored{});
      }
      if (whole && reinterpret_cast<uintptr_t>(to) % alignof(Run<Stored>) == 0) {
        *reinterpret_cast<Run<Stored>*>(to) = results;
      } else {
#pragma unroll
        for (int v = 0; v < kRun; ++v)
          if (inside(v)) to[v] = results.values[v];
      }
      if (stop >= min_of(base + kGroup, block.stop)) break;
    }
  }
}

}  // namespace

void queue_weighted_sums(const Block& block, const Terms& terms, const Noise& noise, Buffer<const void> uploaded,
                         const Output& out, Buffer<int32_t> alarm, const Context& context) {
  const int threads = context.settings.sum_threads, turns = context.settings.sum_turns;
  if (threads % kWarp || threads < kWarp || threads > kMostThreads || turns < 1)
    throw std::invalid_argument("sum_threads must be a multiple of 32 up to 256, and sum_turns at least 1");
  const int num_terms = terms.bounds[terms.num_sums];
  const int64_t first_group = block.start / kGroup, num_groups = ceil_div<int64_t>(block.stop, kGroup) - first_group;
  SumJob job{Table(uploaded.values), int(terms.num_sums), num_terms, noise.reaches != nullptr, noise.scale,
             1.0 / num_terms, 1.0 / (num_terms - 1), noise.seed, first_group, num_groups, turns};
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
  const int64_t blocks = terms.num_sums * ceil_div<int64_t>(num_groups, threads / kWarp * turns);
  Launcher(context).launch(kernel, blocks, threads, BlockArgument(block), job, out, alarm.values);
}

}  // namespace dimkrum::columns
