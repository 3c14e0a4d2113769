// Distances or inner products of all pairs. Rows come in groups, and a task is two groups over one
// span of columns. Each 4 x 4 tile of pairs is summed in registers over a panel, then added up in float64.
// Every pair goes through the same operations in the same order, so equal rows give equal sums.
#include <array>
#include <utility>

#include "columns/cpu/panel.h"

namespace dimkrum::columns {
namespace {

constexpr int kSide = 4, kTilePairs = kSide * kSide;
constexpr int kRowsAtOnce = simd::kBytes == 64 ? 4 : 2;  // narrower machines have 16 registers
constexpr int64_t kGroup = 64;
constexpr int64_t kPanelVectors = 16;  // 32 is 1.4x slower for ten rows, which then crowd L1

// The sums of neighbouring lanes: those of `a`, then those of `b`.
template <class V, size_t... Lane>
DIMKRUM_INLINE V add_neighbours(V a, V b, std::index_sequence<Lane...>) {
  return simd::shuffle<(2 * Lane)...>(a, b) + simd::shuffle<(2 * Lane + 1)...>(a, b);
}

// For as many vectors as there are lanes: lane i is the sum of vector i.
template <class Work, int kCount = kLanes<Work>>
DIMKRUM_INLINE Vec<Work> sum_each(const Vec<Work>* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return add_neighbours(sum_each<Work, kCount / 2>(vectors), sum_each<Work, kCount / 2>(vectors + kCount / 2),
                          std::make_index_sequence<kLanes<Work>>());
  }
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// The same sums in the same order, with one shuffle across the halves of a vector in place of 28.
template <>
DIMKRUM_INLINE Vec<float> sum_each<float, 8>(const Vec<float>* vectors) {
  const auto add = [](__m256 a, __m256 b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); };
  const __m256 first = add(add(vectors[0], vectors[1]), add(vectors[2], vectors[3]));
  const __m256 last = add(add(vectors[4], vectors[5]), add(vectors[6], vectors[7]));
  return _mm256_blend_ps(first, last, 0xf0) + _mm256_permute2f128_ps(first, last, 0x21);
}
#endif

// Hides where a vector came from, so that the compiler neither loads it again for each use nor folds it away.
template <class V>
DIMKRUM_INLINE V in_register(V vector) {
#if defined(__AVX2__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// A gap is multiplied by `one`, which moves its addition to the units that would otherwise idle.
template <PairTerm kTerm, class V>
DIMKRUM_INLINE V term_of(V a, V b, V one) {
  if constexpr (kTerm == PairTerm::kProduct) return a * b;
  else return kTerm == PairTerm::kGap ? absolute(a - b) * one : (a - b) * (a - b);
}

// Adds to the sums of a tile whose right side has kRight rows. On the diagonal, pairs below it are left out.
template <class Work, PairTerm kTerm, bool kDiagonal, int kRight, int kFirst = 0>
void add_tile(const Vec<Work>* left, const Vec<Work>* right, int64_t num_vectors, double* sums) {
  constexpr int64_t kStride = kPanelVectors + 1;
  Vec<Work> lanes[kRowsAtOnce * kSide] = {};
  const Vec<Work> one = in_register(Vec<Work>{} + 1);
  for (int64_t index = 0; index < num_vectors; ++index) {
#pragma GCC unroll 16
    for (int pair = 0; pair < kRowsAtOnce * kSide; ++pair) {
      const int i = kFirst + pair % kRowsAtOnce, j = pair / kRowsAtOnce;
      if (j >= kRight || (kDiagonal && j < i + (kTerm != PairTerm::kProduct))) continue;
      const Vec<Work> a = left[i * kStride + index];
      const Vec<Work> b = in_register((kDiagonal ? left : right)[j * kStride + index]);
      lanes[(i - kFirst) * kSide + j] += term_of<kTerm>(a, b, one);
    }
  }
#pragma GCC unroll 4
  for (int pair = 0; pair < kRowsAtOnce * kSide; pair += kLanes<Work>) {
    using Totals = Vec<double, kLanes<Work>>;
    double* to = sums + kFirst * kSide + pair;
    const Totals totals = simd::load_bytes<Totals>(to) + __builtin_convertvector(sum_each<Work>(lanes + pair), Totals);
    memcpy(to, &totals, sizeof totals);
  }
  if constexpr (kFirst + kRowsAtOnce < kSide)
    add_tile<Work, kTerm, kDiagonal, kRight, kFirst + kRowsAtOnce>(left, right, num_vectors, sums);
}

template <class Work, PairTerm kTerm, bool kDiagonal>
constexpr std::array kAddTile = {&add_tile<Work, kTerm, kDiagonal, 1>, &add_tile<Work, kTerm, kDiagonal, 2>,
                                 &add_tile<Work, kTerm, kDiagonal, 3>, &add_tile<Work, kTerm, kDiagonal, 4>};

struct Group {
  int64_t first_row, num_rows;

  Group(int64_t first, int64_t n) : first_row(first), num_rows(min_of(kGroup, n - first)) {}
  int64_t num_tiles() const { return ceil_div<int64_t>(num_rows, kSide); }
};

template <class Work, PairTerm kTerm>
class PairSums {
 public:
  PairSums(const Block& block, int64_t origin)
      : block_(block), origin_(origin), n_(block.num_clients), side_tiles_(Group(0, n_).num_tiles()) {
    for (int64_t i = 0; i < n_; i += kGroup)
      for (int64_t j = i; j < n_; j += kGroup) groups_.emplace_back(Group(i, n_), Group(j, n_));
  }

  void run(Limits limits, double* totals) const {
    const int64_t num_pairs = groups_.size(), task_sums = side_tiles_ * side_tiles_ * kTilePairs;
    const int64_t most_tasks = min_of(Spans::kMost, limits.scratch_bytes / 2 / (task_sums * 8));
    const Spans spans(block_, n_ + n_ * n_ / 16, most_tasks / num_pairs);
    const int64_t num_tasks = spans.count() * num_pairs, wave = max_of<int64_t>(most_tasks, 1);
    std::vector<double> sums;
    const auto allocate = [&](Arena& arena) { return Panel<Work>(arena, origin_place() + 1, kPanelVectors); };
    std::fill_n(totals, n_ * n_, 0.0);
    // With thousands of rows, even one span's tasks are too many for the scratch, so they go in waves.
    for (int64_t first = 0; first < num_tasks; first += wave) {
      const int64_t count = min_of(wave, num_tasks - first);
      sums.assign(count * task_sums, 0);
      run_tasks(limits, count, allocate, [&](Panel<Work>& panel, int64_t place) {
        const int64_t span = (first + place) / num_pairs;
        const auto [left, right] = groups_[(first + place) % num_pairs];
        add_span(panel, left, right, spans.first(span), spans.last(span), &sums[place * task_sums]);
        return true;
      });
      for (int64_t place = 0; place < count; ++place) {
        const auto [left, right] = groups_[(first + place) % num_pairs];
        add_to_totals(left, right, &sums[place * task_sums], totals);
      }
    }
  }

 private:
  int64_t origin_place() const { return side_tiles_ * kSide * (n_ > kGroup ? 2 : 1); }

  void add_span(Panel<Work>& panel, Group left, Group right, int64_t first, int64_t last, double* sums) const {
    const bool same = left.first_row == right.first_row;
    const int64_t right_place = same ? 0 : kGroup, num_places = right_place + right.num_rows;
    const int64_t num_tiles =
        same ? left.num_tiles() * (left.num_tiles() + 1) / 2 : left.num_tiles() * right.num_tiles();
    const int64_t rows_per_tile = ceil_div(num_places, num_tiles);
    for (; first < last; first += panel.width()) {
      const int64_t end = min_of(last, first + panel.width()),
                    num_vectors = ceil_div<int64_t>(end - first, kLanes<Work>);
      if (origin_ >= 0) panel.template fill<false>(block_, first, end, origin_, 1, origin_place());
      fill(panel, left, 0, first, end);
      if (!same) fill(panel, right, right_place, first, end);
      int64_t fetched = 0;
      for (int64_t i = 0; i < left.num_tiles(); ++i) {
        for (int64_t j = same ? i : 0; j < right.num_tiles(); ++j) {
          panel.prefetch_rows(fetched, min_of(fetched + rows_per_tile, num_places));
          fetched += rows_per_tile;
          const auto& by_rows = same && i == j ? kAddTile<Work, kTerm, true> : kAddTile<Work, kTerm, false>;
          const auto add = by_rows[min_of<int64_t>(kSide, right.num_rows - j * kSide) - 1];
          add(panel.row(i * kSide), panel.row(right_place + j * kSide), num_vectors,
              sums + (i * side_tiles_ + j) * kTilePairs);
        }
      }
    }
  }

  void fill(Panel<Work>& panel, Group group, int64_t place, int64_t first, int64_t last) const {
    panel.template fill<false>(block_, first, last, group.first_row, group.num_rows, place);
    if (origin_ < 0) return;
    const Vec<Work>* origin = panel.row(origin_place());
    for (int64_t i = 0; i < group.num_rows; ++i) {
      if (group.first_row + i == origin_) continue;
      Vec<Work>* row = panel.row(place + i);
      for (int64_t index = 0; index * kLanes<Work> < last - first; ++index) row[index] -= origin[index];
    }
  }

  void add_to_totals(Group left, Group right, const double* sums, double* totals) const {
    for (int64_t i = 0; i < left.num_rows; ++i) {
      for (int64_t j = left.first_row == right.first_row ? i : 0; j < right.num_rows; ++j) {
        const int64_t row = left.first_row + i, column = right.first_row + j;
        const int64_t tile = i / kSide * side_tiles_ + j / kSide;
        totals[column * n_ + row] = totals[row * n_ + column] +=
            sums[tile * kTilePairs + i % kSide * kSide + j % kSide];
      }
    }
  }

  const Block& block_;
  const int64_t origin_, n_, side_tiles_;
  std::vector<std::pair<Group, Group>> groups_;
};

template <class Work>
void run_in(const Block& block, Limits limits, PairTerm term, int64_t origin, double* totals) {
  switch (term) {
    case PairTerm::kSquaredGap: return PairSums<Work, PairTerm::kSquaredGap>(block, origin).run(limits, totals);
    case PairTerm::kProduct: return PairSums<Work, PairTerm::kProduct>(block, origin).run(limits, totals);
    case PairTerm::kGap: return PairSums<Work, PairTerm::kGap>(block, origin).run(limits, totals);
  }
}

}  // namespace

void pair_sums(Block block, Limits limits, bool wide, int64_t term, int64_t origin, Doubles sums) {
  (wide ? run_in<double> : run_in<float>)(block, limits, PairTerm(term), origin, sums.values);
}

}  // namespace dimkrum::columns
