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
  static void prefetch_record(const Job& job, int64_t pair) {
    const Record<Work>& record = job.record<Work>(pair);
    __builtin_prefetch(&record.low, 1), __builtin_prefetch(&record.nonfinite, 1);
  }

  static void prefetch_room(const Job& job, int64_t pair) {
    const int64_t count = __atomic_load_n(&job.record<Work>(pair).between, __ATOMIC_RELAXED);
    const uintptr_t end = uintptr_t(job.keys<Work>(pair)) + count * sizeof(Key);
    for (int line = 0; line < 4; ++line) __builtin_prefetch(reinterpret_cast<void*>(end + line * simd::kLineBytes), 1);
  }

  PrunedCandidates(const Job& job, int64_t pair) : job_(job), record_(job.record<Work>(pair)), keys_(job.keys<Work>(pair)) {
    while ((count_ = __atomic_exchange_n(&record_.between, kHeld, __ATOMIC_ACQUIRE)) == kHeld) std::this_thread::yield();
  }
  ~PrunedCandidates() { __atomic_store_n(&record_.between, count_, __ATOMIC_RELEASE); }
  PrunedCandidates(const PrunedCandidates&) = delete;

  // Only keys above it need to be added. K ties prove all that ties can.
  Key limit() const {
    return record_.nonfinite ? F::kMagnitude : record_.low - (record_.low > 0 && record_.at_low < job_.k);
  }

  // `differences` has zeros up to a whole vector.
  void add(const Work* differences, int count) {
    Keys most{}, ties{}, low = L::all(record_.low);
    Key *end = keys_ + count_, *const last_start = keys_ + job_.capacity - kLanes;
    for (int at = 0; at < count; at += kLanes) {
      if (end > last_start) end = prune(end - keys_), low = L::all(record_.low);
      const Keys gaps = L::gaps(simd::load<Work>(differences + at), simd::Vec<Work>{});
      most = max_of(most, gaps), simd::add_where(gaps == low, ties, 1);
      end += simd::compress(end, gaps, simd::greater_bits(gaps, low));
    }
    // The zeros count only where `low` is zero, and ties with an earlier `low` once at_low has reached K.
    count_ = end - keys_, record_.at_low += sum_lanes(ties);
    if (simd::greater_bits(most, L::all(F::kInfinity - 1))) record_.nonfinite = 1;
  }

 private:
  __attribute__((noinline)) Key* prune(int64_t count) {
    const Key kth = kth_largest<Work>(keys_, count, job_.k, record_.low, largest_key<Work>(keys_, count));
    Key* end = keys_;
    L::for_each(keys_, count, [&](Keys gaps) { end += simd::compress(end, gaps, simd::greater_bits(gaps, L::all(kth))); });
    record_.low = kth, record_.at_low = job_.k;
    return end;
  }

  const Job& job_;
  Record<Work>& record_;
  Key* keys_;
  int64_t count_;
};

}  // namespace dimkrum::topk
