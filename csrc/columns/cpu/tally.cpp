// Counts each row's magnitudes below a bracket, in its bins and above it, by whether their sign is that of the
// column's majority. One pass over memory. Few keys are in a bracket, and only those leave the vector registers.
#include <mutex>

#include "columns/cpu/panel.h"
#include "columns/cpu/signs.h"

namespace dimkrum::columns {
namespace {

// Columns in a task, which keeps the counts of a lane within 32 bits.
constexpr int64_t kMostColumns = int64_t(1) << 30;

template <class Work>
class Tally {
  using Key = Integer<Work>;
  using Keys = Integers<Work>;
  struct Lanes {
    Keys agreeing, above, agreeing_above;
  };

 public:
  Tally(Arena& arena, const Block& block, Limits limits, bool has_origin, Brackets brackets)
      : block_(block),
        brackets_(brackets),
        n_(block.num_clients - has_origin),
        row_slots_(2 * (brackets.num_bins + 2)),
        num_vectors_(panel_vectors(block.num_clients, limits)),
        panel_(arena, n_ + 1, num_vectors_),
        majority_(arena.take<Keys>(num_vectors_)),
        slots_(arena.take<Key>((num_vectors_ + 1) * kLanes<Work>)),
        lanes_(arena.take<Lanes>(n_)),
        counts_(arena.take<uint32_t>(n_ * row_slots_)) {}

  // Returns whether all values were finite.
  bool count(int64_t first, int64_t last) {
    std::fill_n(counts_, n_ * row_slots_, 0);
    std::fill_n(lanes_, n_, Lanes{});
    std::fill_n(panel_.row(n_), num_vectors_, Vec<Work>{});  // the origin, unless the block has one
    num_columns_ = last - first, num_padded_ = 0;
    bool finite = true;
    for (; first < last; first += panel_.width()) {
      const int64_t width = min_of(panel_.width(), last - first), used = ceil_div<int64_t>(width, kLanes<Work>);
      finite &= panel_.template fill<true>(block_, first, first + width, 0, block_.num_clients);
      for (int64_t index = 0; index < used; ++index)
        majority_[index] =
            sign_about(sum_signs<Work>(panel_.row(0) + index, panel_.stride(), n_, panel_.row(n_)[index]), Keys{});
      panel_.prefetch_rows(n_, block_.num_clients);
      for (int64_t row = 0; row < n_; ++row) {
        panel_.prefetch_rows(row, row + 1);
        count_row(row, used);
      }
      num_padded_ += used * kLanes<Work> - width;
    }
    return finite;
  }

  void add_to(int64_t* totals) const {
    for (int64_t row = 0; row < n_; ++row, totals += row_slots_) {
      const uint32_t* counts = counts_ + row * row_slots_;
      const int64_t agreeing = sum(lanes_[row].agreeing), agreeing_above = sum(lanes_[row].agreeing_above);
      const int64_t above[2] = {sum(lanes_[row].above) - agreeing_above, agreeing_above};
      int64_t below[2] = {num_columns_ + num_padded_ - agreeing - above[0], agreeing - above[1]};
      for (int64_t slot = 2; slot < row_slots_ - 2; ++slot)
        totals[slot] += counts[slot], below[slot % 2] -= counts[slot];
      for (int agrees : {0, 1}) totals[agrees] += below[agrees], totals[row_slots_ - 2 + agrees] += above[agrees];
      totals[brackets_.low[row] ? 1 : 3] -= num_padded_;  // a column of zeros has key 0, and agrees
    }
  }

 private:
  static int64_t sum(Keys lanes) {
    int64_t total = 0;
    for (int lane = 0; lane < kLanes<Work>; ++lane) total += lanes[lane];
    return total;
  }

  DIMKRUM_INLINE void count_row(int64_t row, int64_t num_vectors) {
    const Keys low = Keys{} + Key(brackets_.low[row]), high = Keys{} + Key(brackets_.high[row]);
    const Keys shift = Keys{} + Key(brackets_.shift[row]);
    const Vec<Work> *values = panel_.row(row), *origin = panel_.row(n_);
    const Keys* majority = majority_;
    Key *const slots = slots_, *end = slots;
    Lanes lanes = lanes_[row];
    for (int64_t index = 0; index < num_vectors; ++index) {
      const Keys keys = Keys(absolute(values[index] - origin[index]));
      const Keys agrees = sign_about(values[index], origin[index]) == majority[index], above = keys > high;
      lanes.agreeing -= agrees, lanes.above -= above, lanes.agreeing_above -= agrees & above;
      const Keys bins = (keys - low) >> shift;
      using Unsigned = Vec<std::make_unsigned_t<Key>>;  // lanes outside the bracket may wrap
      end += simd::compress(end, Keys(Unsigned(bins) + Unsigned(bins) - Unsigned(agrees)),
                            simd::between_bits(keys, low - 1, high + 1));
    }
    lanes_[row] = lanes;
    uint32_t* counts = counts_ + row * row_slots_ + 2;
    for (const Key* slot = slots; slot < end; ++slot) ++counts[*slot];
  }

  const Block& block_;
  Brackets brackets_;
  int64_t n_, row_slots_, num_vectors_, num_columns_ = 0, num_padded_ = 0;
  Panel<Work> panel_;
  Keys* majority_;
  Key* slots_;
  Lanes* lanes_;
  uint32_t* counts_;
};

template <class Work>
bool run_in(const Block& block, Limits limits, bool has_origin, Brackets brackets, int64_t* totals) {
  // Counts are exact, so the cut may follow the threads. Each task ends by adding up a whole table.
  const int64_t num_tasks = max_of(limits.num_threads, ceil_div(block.stop - block.start, kMostColumns));
  const Spans spans(block, 4 * block.num_clients, num_tasks);
  std::mutex adding;
  const auto allocate = [&](Arena& arena) { return Tally<Work>(arena, block, limits, has_origin, brackets); };
  return run_tasks(limits, spans.count(), allocate, [&](Tally<Work>& tally, int64_t span) {
    const bool finite = tally.count(spans.first(span), spans.last(span));
    const std::lock_guard lock(adding);
    tally.add_to(totals);
    return finite;
  });
}

}  // namespace

bool tally_signs(Block block, Limits limits, bool wide, bool has_origin, Brackets brackets, Buffer<int64_t> counts) {
  return (wide ? run_in<double> : run_in<float>)(block, limits, has_origin, brackets, counts.values);
}

}  // namespace dimkrum::columns
