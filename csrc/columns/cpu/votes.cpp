// Each column's mean or trimmed mean, and the vote of its signs on whether that stands. One pass over memory: a
// mean reads the rows in place, and a trimmed mean sorts a panel of them.
#include "columns/cpu/output.h"
#include "columns/cpu/panel.h"
#include "columns/cpu/signs.h"
#include "columns/cpu/sorter.h"
#include "columns/cpu/tile.h"

namespace dimkrum::columns {
namespace {

DIMKRUM_INLINE Wide decide(Vote vote, Integers<double> votes, Wide mean, Wide origin) {
  const Wide outvoted = vote.reverses ? origin + (origin - mean) : origin;
  return (votes >= vote.margin) | (votes <= -vote.margin) ? mean : outvoted;
}

struct Poll {
  Wide origin[kVectors], means[kVectors];
  Integers<double> votes[kVectors];
};

template <class Stored>
void poll_rows(const Tile<Stored> tile, int64_t first_row, int64_t num_rows, double share, Poll* __restrict poll) {
  const Stored* rows[kRowsAtOnce];
  for (int64_t row = 0; row < num_rows; ++row) rows[row] = tile.row(first_row + row);
  tile.for_each_step([&](int64_t index, auto read) DIMKRUM_INLINE_LAMBDA {
    Wide values[kStepVectors], origin[kStepVectors], means[kStepVectors];
    Integers<double> votes[kStepVectors];
    for (int i = 0; i < kStepVectors; ++i) {
      origin[i] = poll->origin[index + i];
      means[i] = first_row ? poll->means[index + i] : Wide{};
      votes[i] = first_row ? poll->votes[index + i] : Integers<double>{};
    }
    for (int64_t row = 0; row < num_rows; ++row) {
      read(rows[row], values);
      for (int i = 0; i < kStepVectors; ++i)
        means[i] += share * values[i], votes[i] += sign_about(values[i], origin[i]);
    }
    for (int i = 0; i < kStepVectors; ++i) poll->means[index + i] = means[i], poll->votes[index + i] = votes[i];
  });
}

bool plain_means(const Block& block, Limits limits, Vote vote, Output out) {
  const int64_t n = block.num_clients - vote.has_origin;
  const auto allocate = [](Arena& arena) { return arena.take<Poll>(1); };
  return map_spans(block, limits, n + 1, allocate, [&, vote, n](Poll* poll, int64_t first, int64_t last) {
    FiniteCheck check;
    std::fill_n(poll->origin, kVectors, Wide{});
    for_each_tile(block, first, last, [&](const auto& tile) {
      if (vote.has_origin) tile.copy_row(n, poll->origin);
      for (int64_t row = 0; row < n; row += kRowsAtOnce)
        poll_rows(tile, row, min_of(kRowsAtOnce, n - row), 1.0 / n, poll);
      FiniteCheck own = check;  // a copy can stay in a register
      for (int64_t index = 0; index < tile.num_vectors(); ++index) {
        own.see(poll->means[index]), own.see(poll->origin[index]);
        poll->means[index] = decide(vote, poll->votes[index], poll->means[index], poll->origin[index]);
      }
      check = own;
      write_results(out, tile.first - block.start, poll->means, tile.count);
    });
    return check.passed();
  });
}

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
bool trimmed_means(const Block& block, Limits limits, Vote vote, Output out) {
  constexpr int kParts = kLanes<Work> / kLanes<double>;
  const int64_t rows = block.num_clients, n = rows - vote.has_origin, num_vectors = panel_vectors(rows, limits);
  const Sorter<Work> sorter(n);
  const auto allocate = [&](Arena& arena) {
    return Buffers<Work>{{arena, rows, num_vectors}, arena.take<Vec<Work>>(n), arena.take<Wide>(num_vectors * kParts)};
  };
  return map_spans(block, limits, 2 * n, allocate, [&, vote, n](Buffers<Work>& buffers, int64_t first, int64_t last) {
    auto [panel, sorted, results] = buffers;
    const int64_t rows_per_sort = ceil_div(rows, num_vectors);
    const double share = 1.0 / (n - 2 * vote.trim);
    bool finite = true;
    for (; first < last; first += panel.width()) {
      const int64_t count = min_of(panel.width(), last - first);
      finite &= panel.template fill<true>(block, first, first + count, 0, rows);
      for (int64_t index = 0; index * kLanes<Work> < count; ++index) {
        panel.prefetch_rows(index * rows_per_sort, min_of((index + 1) * rows_per_sort, rows));
        const Vec<Work> origin = vote.has_origin ? panel.row(n)[index] : Vec<Work>{};
        const Integers<Work> votes = sum_signs<Work>(panel.row(0) + index, panel.stride(), n, origin);
        sorter.sort(panel.row(0) + index, panel.stride(), sorted);
        for (int part = 0; part < kParts; ++part) {
          Wide mean = {};
          for (int64_t rank = vote.trim; rank < n - vote.trim; ++rank)
            mean += share * part_of<Work>(sorted + rank, part);
          const auto own = simd::load_bytes<Vec<Integer<Work>, kLanes<double>>>(
              reinterpret_cast<const Integer<Work>*>(&votes) + part * kLanes<double>);
          results[index * kParts + part] =
              decide(vote, __builtin_convertvector(own, Integers<double>), mean, part_of<Work>(&origin, part));
        }
      }
      write_results(out, first - block.start, results, count);
    }
    return finite;
  });
}

}  // namespace

bool voted_mean(Block block, Limits limits, Vote vote, Output out) {
  if (!vote.trim) return plain_means(block, limits, vote, out);
  return (block.dtype == Dtype::kFloat64 ? trimmed_means<double> : trimmed_means<float>)(block, limits, vote, out);
}

}  // namespace dimkrum::columns
