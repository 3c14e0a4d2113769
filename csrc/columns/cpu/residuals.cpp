// ResidualBase's two passes. Each lane fits a repeated-median line to one sorted column, in float64.
#include <cmath>

#include "columns/cpu/output.h"
#include "columns/cpu/panel.h"
#include "columns/cpu/sorter.h"

namespace dimkrum::columns {
namespace {

// What all threads share.
struct Plan {
  Plan(const Block& block, Limits limits, Cutoffs cutoffs)
      : block(block),
        n(block.num_clients),
        num_vectors(panel_vectors(n, limits)),
        cutoffs(cutoffs),
        all(n),
        others(n - 1),
        reciprocals(n) {
    for (int64_t gap = 1; gap < n; ++gap) reciprocals[gap] = 1.0 / gap;
  }

  int64_t column_cost() const { return 4 * n * n; }

  const Block& block;
  const int64_t n, num_vectors;
  const Cutoffs cutoffs;
  const Sorter<double> all, others;
  std::vector<double> reciprocals;
};

Wide median(const Wide* sorted, int64_t n) { return median_of(reinterpret_cast<const double*>(sorted), n); }

// One thread's buffers. After fit(), each row's value, fit and confidence are at hand.
class Lines {
 public:
  Lines(Arena& arena, const Plan& plan) : panel(arena, plan.n, plan.num_vectors), plan_(plan) {
    for (Wide** buffer : {&values, &fits, &confidences, &sorted_, &slopes_, &offsets_})
      *buffer = arena.take<Wide>(plan.n);
    results = arena.take<Wide>(max_of(plan.n, plan.num_vectors));
  }

  void fit(int64_t index) {
    const int64_t n = plan_.n;
    for (int64_t i = 0; i < n; ++i) values[i] = panel.row(i)[index];
    plan_.all.sort(values, 1, sorted_);
    const Wide middle = median(sorted_, n), slope = repeated_median_slope();
    for (int64_t i = 0; i < n; ++i) {
      offsets_[i] = rank_of(i) - 0.5 * (n - 1);
      fits[i] = middle + slope * offsets_[i];
      confidences[i] = absolute(values[i] - fits[i]);
    }
    plan_.all.sort(confidences, 1, sorted_);
    const Wide scale = 1.4826 * (1 + 5.0 / (n - 1)) * median(sorted_ + 1, n - 1) + 1e-7;
    const Wide bound = plan_.cutoffs.residual * std::sqrt(2.0 / n) * scale;
    const double flat = 1 - 1.0 / n, curve = 12.0 / (n * (n * n - 1));
    for (int64_t i = 0; i < n; ++i) {
      const Wide allowed = bound * square_root(flat - curve * offsets_[i] * offsets_[i]);
      confidences[i] = min_of(allowed / confidences[i], Wide{} + 1);
    }
  }

  Panel<double> panel;
  Wide *values, *fits, *confidences, *results;

 private:
  Wide repeated_median_slope() {
    const int64_t n = plan_.n;
    const double* reciprocals = plan_.reciprocals.data();
    Wide* medians = fits;
    for (int64_t i = 0; i < n; ++i) {
      const Wide own = sorted_[i];
      for (int64_t j = 0; j < i; ++j) slopes_[j] = (own - sorted_[j]) * reciprocals[i - j];
      for (int64_t j = i + 1; j < n; ++j) slopes_[j - 1] = (sorted_[j] - own) * reciprocals[j - i];
      plan_.others.sort(slopes_, 1, slopes_);
      medians[i] = median(slopes_, n - 1);
    }
    plan_.all.sort(medians, 1, medians);
    return median(medians, n);
  }

  Wide rank_of(int64_t i) const {
    const Wide own = values[i];
    decltype(own < own) rank = {};  // a comparison gives -1 where it holds
    for (int64_t j = 0; j < i; ++j) rank -= values[j] <= own;
    for (int64_t j = i + 1; j < plan_.n; ++j) rank -= values[j] < own;
    return __builtin_convertvector(rank, Wide);
  }

  const Plan& plan_;
  Wide *sorted_, *slopes_, *offsets_;
};

Wide sample_deviation(const Wide* values, int64_t n) {
  Wide mean = {}, squares = {};
  for (int64_t i = 0; i < n; ++i) mean += values[i];
  mean /= double(n);
  for (int64_t i = 0; i < n; ++i) squares += (values[i] - mean) * (values[i] - mean);
  return square_root(squares / double(n - 1));
}

}  // namespace

void residual_confidence(Block block, Limits limits, Cutoffs cutoffs, Doubles totals) {
  const Plan plan(block, limits, cutoffs);
  const int64_t n = plan.n;
  reduce_spans(block, limits, plan.column_cost(), totals.values, [&](Arena& arena) { return Lines(arena, plan); },
               [&](Lines& lines, int64_t first, int64_t last, double* sums) {
    bool finite = true;
    std::fill_n(lines.results, n, Wide{});
    for (; first < last; first += lines.panel.width()) {
      const int64_t count = min_of(lines.panel.width(), last - first);
      finite &= lines.panel.fill<true>(block, first, first + count, 0, n);
      // The zeros that pad the last vector have equal confidences, so they add nothing.
      for (int64_t index = 0; index * kLanes<double> < count; ++index) {
        lines.fit(index);
        const Wide deviation = sample_deviation(lines.confidences, n);
        for (int64_t i = 0; i < n; ++i) lines.results[i] += lines.confidences[i] * deviation;
      }
    }
    for (int64_t i = 0; i < n; ++i) sums[i] = finite ? sum_lanes(lines.results[i]) : NAN;
  });
}

bool corrected_sum(Block block, Limits limits, Doubles weights, Cutoffs cutoffs, Output out) {
  const Plan plan(block, limits, cutoffs);
  return map_spans(block, limits, plan.column_cost(), [&](Arena& arena) { return Lines(arena, plan); },
                   [&](Lines& lines, int64_t first, int64_t last) {
    bool finite = true;
    for (; first < last; first += lines.panel.width()) {
      const int64_t count = min_of(lines.panel.width(), last - first);
      finite &= lines.panel.fill<true>(block, first, first + count, 0, plan.n);
      for (int64_t index = 0; index * kLanes<double> < count; ++index) {
        lines.fit(index);
        Wide sum = {};
        for (int64_t i = 0; i < plan.n; ++i)
          sum += weights.values[i] * (lines.confidences[i] < cutoffs.confidence ? lines.fits[i] : lines.values[i]);
        lines.results[index] = sum;
      }
      write_results(out, first - block.start, lines.results, count);
    }
    return finite;
  });
}

}  // namespace dimkrum::columns
