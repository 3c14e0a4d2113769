// A pair's candidates in little more room than K keys. When they overflow, `low` rises to their K-th largest,
// which no later gap can bring down. So the sample need not bound their number, and several times as many pairs
// fit in a batch.
#pragma once

#include <thread>

#include "topk/cpu/keys.h"

namespace dimkrum::topk {

// Holds one pair's record against other threads while it lives.
template <class Work>
class PrunedCandidates : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;
  static constexpr int64_t kHeld = -1;  // in place of the record's count

 public:
  // The plan leaves room for this many keys beside K, and for a vector beyond them.
  static constexpr int kMostAdded = 64;

  PrunedCandidates(const Job& job, int64_t pair) : job_(job), record_(job.record<Work>(pair)), keys_(job.keys<Work>(pair)) {
    while ((count_ = __atomic_exchange_n(&record_.between, kHeld, __ATOMIC_ACQUIRE)) == kHeld) std::this_thread::yield();
  }
  ~PrunedCandidates() { __atomic_store_n(&record_.between, count_, __ATOMIC_RELEASE); }
  PrunedCandidates(const PrunedCandidates&) = delete;

  // Only keys above it need to be added. K ties prove all that ties can.
  Key limit() const { return record_.nonfinite ? F::kMagnitude : record_.low - (record_.low > 0 && record_.at_low < job_.k); }

  // `added` has zeros up to a whole vector.
  void add(const Key* added, int count) {
    if (count_ + count + kLanes > job_.capacity) prune();
    const Keys low = L::all(record_.low);
    Keys most{};
    int64_t total = count_, ties = 0;
    for (int at = 0; at < count; at += kLanes) {
      const Keys gaps = simd::load_bytes<Keys>(added + at);
      const uint32_t above = simd::greater_bits(gaps, low);
      most = max_of(most, gaps), ties += __builtin_popcount(simd::greater_bits(gaps, low - 1) & ~above);
      total += simd::compress(keys_ + total, gaps, above);
    }
    count_ = total, record_.at_low += ties;  // the padding counts only where `low` is zero, and ties prove nothing
    if (simd::greater_bits(most, L::all(F::kInfinity - 1))) record_.nonfinite = 1;
  }

 private:
  __attribute__((noinline)) void prune() {
    const Key kth = kth_largest<Work>(keys_, count_, job_.k, record_.low, largest_key<Work>(keys_, count_));
    Key* kept = keys_;
    L::for_each(keys_, count_, [&](Keys gaps) { kept += simd::compress(kept, gaps, simd::greater_bits(gaps, L::all(kth))); });
    count_ = kept - keys_, record_.low = kth, record_.at_low = job_.k;
  }

  const Job& job_;
  Record<Work>& record_;
  Key* keys_;
  int64_t count_;
};

}  // namespace dimkrum::topk
