// The largest gap between each row and the last, in each run of columns. One pass over memory.
#include "columns/cpu/tile.h"

namespace dimkrum::columns {
namespace {

template <class Stored>
double peak_gap(const Tile<Stored> tile, int64_t row) {
  const Stored *own = tile.row(row), *last = tile.row(tile.block.num_clients - 1);
  Wide peaks[kStepVectors] = {};
  tile.for_each_step([&](int64_t, auto read) DIMKRUM_INLINE_LAMBDA {
    Wide values[kStepVectors], others[kStepVectors];
    read(own, values), read(last, others);
    for (int i = 0; i < kStepVectors; ++i) peaks[i] = max_of(absolute(values[i] - others[i]), peaks[i]);
  });
  for (int i = 1; i < kStepVectors; ++i) peaks[0] = max_of(peaks[i], peaks[0]);
  double peak = 0;
  for (int lane = 0; lane < kLanes<double>; ++lane) peak = max_of(peaks[0][lane], peak);
  return peak;
}

}  // namespace

void raise_peaks(Block block, Limits limits, int64_t run_length, int64_t num_runs, Doubles peaks) {
  const auto allocate = [](Arena& arena) { return arena.take<char>(1); };  // threads are counted by their scratch
  map_spans(block, limits, block.num_clients, allocate, [&](char*, int64_t first, int64_t last) {
    // A span takes the whole of each run that starts in it, so no two threads share a peak.
    int64_t run = first == block.start ? first / run_length : ceil_div(first, run_length);
    for (; run * run_length < last; ++run) {
      const int64_t start = max_of(run * run_length, block.start), stop = min_of((run + 1) * run_length, block.stop);
      for_each_tile(block, start, stop, [&](const auto& tile) {
        for (int64_t row = 0; row < block.num_clients - 1; ++row) {
          double& peak = peaks.values[row * num_runs + run];
          peak = max_of(peak_gap(tile, row), peak);
        }
      });
    }
    return true;
  });
}

}  // namespace dimkrum::columns
