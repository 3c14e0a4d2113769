// The native kernels behind dimkrum/ops/columns, where reference.py defines each result.
#pragma once

#include "common/block.h"
#include "common/context.h"

namespace dimkrum::columns {

struct Limits {
  int64_t num_threads, scratch_bytes;
};

// Vectors of the block's width, `stride` values apart.
struct Output {
  void* values;
  Dtype dtype;
  int64_t stride;
};

// Sum s adds the terms from bounds[s] to bounds[s + 1]: each a row times a weight.
struct Terms {
  int64_t num_sums;
  const int64_t *bounds, *rows;
  const double* weights;
};

struct Noise {
  double scale;  // 0 for none
  uint64_t seed;
  bool adaptive;
  const int64_t* reaches;  // for each segment, whether it gets noise; null for all
};

struct Window {
  int64_t first;  // -1 for the values nearest the median
  int64_t length;
};

struct Cutoffs {
  double residual, confidence;
};

enum class PairTerm : int64_t { kSquaredGap, kProduct, kGap };

// With `has_origin`, the last row is not a voter: signs are those of the other rows less that one.
struct Vote {
  int64_t margin, trim;
  bool reverses, has_origin;
};

// Row r's keys from low[r] to high[r] fall into `num_bins` bins of 2^shift[r] keys each.
struct Brackets {
  const int64_t *low, *high, *shift;
  int64_t num_bins;
};

using Doubles = Buffer<double>;

// On the CPU. Those that return a bool say whether all that they read was finite.
bool weighted_sums(Block block, Limits limits, Terms terms, Noise noise, Output out);
bool dense_sums(Block block, Limits limits, Doubles weights, int64_t num_sums, Output out);
void distances_to_sum(Block block, Limits limits, Terms terms, Doubles sums);
// `origin` is -1 for none. `wide` multiplies in float64, and `term` is a PairTerm.
void pair_sums(Block block, Limits limits, bool wide, int64_t term, int64_t origin, Doubles sums);
void products_with(Block block, Limits limits, int64_t direction, int64_t origin, Doubles sums);
void take_columns(Block block, Limits limits, Buffer<const int64_t> columns, int64_t count, Doubles out);
// Raises `peaks`, which is (rows - 1, num_runs), to the gaps between each row and the last.
void raise_peaks(Block block, Limits limits, int64_t run_length, int64_t num_runs, Doubles peaks);
bool voted_mean(Block block, Limits limits, Vote vote, Output out);
// Adds to `counts`. `wide` takes the keys of float64 values.
bool tally_signs(Block block, Limits limits, bool wide, bool has_origin, Brackets brackets, Buffer<int64_t> counts);
bool window_mean(Block block, Limits limits, Window window, Output out);
void residual_confidence(Block block, Limits limits, Cutoffs cutoffs, Doubles sums);
bool corrected_sum(Block block, Limits limits, Doubles weights, Cutoffs cutoffs, Output out);

// In CUDA. `uploaded` is the GPU's copy of the terms' three arrays and the noise's `reaches`, or null if they are
// few. `alarm`, unless null, is set if a sum is not finite.
void queue_weighted_sums(const Block& block, const Terms& terms, const Noise& noise, Buffer<const void> uploaded,
                         const Output& out, Buffer<int32_t> alarm, const Context& context);

}  // namespace dimkrum::columns
