// Each column's mean or trimmed mean, and the vote of its signs on whether that stands. One pass over memory.
#include "columns/cpu/output.h"
#include "columns/cpu/panel.h"
#include "columns/cpu/signs.h"
#include "columns/cpu/sorter.h"

namespace dimkrum::columns {
namespace {

template <class Work>
struct Buffers {
  Panel<Work> panel;
  Vec<Work>* sorted;
  Wide* results;
};

template <class Work>
DIMKRUM_INLINE Wide part_of(const Vec<Work>* vector, int part) {
  return simd::load<double>(reinterpret_cast<const Work*>(vector) + part * kLanes<double>);
}

template <class Work>
bool run_in(const Block& block, Limits limits, Vote vote, Output out) {
  constexpr int kParts = kLanes<Work> / kLanes<double>;
  const int64_t rows = block.num_clients, n = rows - vote.has_origin, num_vectors = panel_vectors(rows, limits);
  const Sorter<Work> sorter(vote.trim ? n : 1);
  const auto allocate = [&](Arena& arena) {
    return Buffers<Work>{{arena, rows, num_vectors}, arena.take<Vec<Work>>(n), arena.take<Wide>(num_vectors * kParts)};
  };
  return map_spans(block, limits, 2 * n, allocate, [&, vote, n](Buffers<Work>& buffers, int64_t first, int64_t last) {
    auto [panel, sorted, results] = buffers;
    const int64_t num_kept = n - 2 * vote.trim, rows_per_step = ceil_div(rows, num_vectors);
    const double share = 1.0 / num_kept, margin = vote.margin;
    bool finite = true;
    for (; first < last; first += panel.width()) {
      const int64_t count = min_of(panel.width(), last - first);
      finite &= panel.template fill<true>(block, first, first + count, 0, rows);
      for (int64_t index = 0; index * kLanes<Work> < count; ++index) {
        panel.prefetch_rows(index * rows_per_step, min_of((index + 1) * rows_per_step, rows));
        const Vec<Work>*kept = panel.row(0) + index, origin = vote.has_origin ? panel.row(n)[index] : Vec<Work>{};
        int64_t stride = panel.stride();
        const Vec<Work> votes = __builtin_convertvector(sum_signs<Work>(kept, stride, n, origin), Vec<Work>);
        if (vote.trim) {
          sorter.sort(kept, stride, sorted);
          kept = sorted + vote.trim, stride = 1;
        }
        Wide means[kParts] = {};
        for (int64_t rank = 0; rank < num_kept; ++rank)
          for (int part = 0; part < kParts; ++part) means[part] += share * part_of<Work>(kept + rank * stride, part);
        for (int part = 0; part < kParts; ++part) {
          const Wide start = part_of<Work>(&origin, part);
          const Wide outvoted = vote.reverses ? start + (start - means[part]) : start;
          results[index * kParts + part] = absolute(part_of<Work>(&votes, part)) >= margin ? means[part] : outvoted;
        }
      }
      write_results(out, first - block.start, results, count);
    }
    return finite;
  });
}

}  // namespace

bool voted_mean(Block block, Limits limits, Vote vote, Output out) {
  return (block.dtype == Dtype::kFloat64 ? run_in<double> : run_in<float>)(block, limits, vote, out);
}

}  // namespace dimkrum::columns
