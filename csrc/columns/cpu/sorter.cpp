#include "columns/cpu/sorter.h"

#include <array>
#include <utility>

namespace dimkrum::columns {
namespace {

constexpr int kRun = simd::kBytes == 64 ? 32 : 16;  // about as many vectors as there are registers

// The comparators that sort n values which are already sorted in runs of `run`, a power of two.
template <class Visit>
constexpr void for_each_comparator(int n, int run, Visit visit) {
  for (; run < n; run *= 2) {
    for (int start = 0; start < n; start += 2 * run) {
      const int stop = min_of(start + 2 * run, n);
      for (int gap = run; gap; gap /= 2)
        for (int first = start + gap % run; first + gap < stop; first += 2 * gap)
          for (int low = first; low < min_of(first + gap, stop - gap); ++low)
            visit(Comparator{uint16_t(low), uint16_t(low + gap)});
    }
  }
}

struct Network {
  Comparator comparators[191] = {};  // what 32 values need
  int size = 0;
};

constexpr Network network_for(int n) {
  Network network;
  for_each_comparator(n, 1, [&](Comparator comparator) { network.comparators[network.size++] = comparator; });
  return network;
}

template <class V>
DIMKRUM_INLINE void order(V* vectors, Comparator comparator) {
  const V a = vectors[comparator.low], b = vectors[comparator.high];
  vectors[comparator.low] = min_of(a, b);
  vectors[comparator.high] = max_of(a, b);
}

template <class V, int kCount>
void sort_in_registers(const V* values, int64_t stride, V* sorted) {
  static constexpr Network kNetwork = network_for(kCount);
  V held[kCount];
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) held[i] = values[i * stride];
#pragma GCC unroll 191
  for (int step = 0; step < kNetwork.size; ++step) order(held, kNetwork.comparators[step]);
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) sorted[i] = held[i];
}

template <class V, size_t... Index>
constexpr auto register_sorts(std::index_sequence<Index...>) {
  return std::array{&sort_in_registers<V, Index + 1>...};
}

}  // namespace

template <class Work>
Sorter<Work>::Sorter(int64_t n) : n_(n) {
  for_each_comparator(n, kRun, [&](Comparator comparator) { merges_.push_back(comparator); });
}

template <class Work>
void Sorter<Work>::sort(const Vec<Work>* values, int64_t stride, Vec<Work>* sorted) const {
  static constexpr auto kSorts = register_sorts<Vec<Work>>(std::make_index_sequence<kRun>());
  for (int64_t first = 0; first < n_; first += kRun)
    kSorts[min_of<int64_t>(kRun, n_ - first) - 1](values + first * stride, stride, sorted + first);
  for (const Comparator comparator : merges_) order(sorted, comparator);
}

template class Sorter<float>;
template class Sorter<double>;

}  // namespace dimkrum::columns
