// One pair's counts, sum and candidates during a task. They join the shared record by atomic addition.
#pragma once

#include <utility>

#include "topk/cpu/sums.h"

namespace dimkrum::topk {

// begin() and drain() return the pair's limit: from then on, only keys above it need to be staged.
template <class Work, bool kTwoSided>
class PairTally : ScanLanes<Work, kTwoSided> {
  using L = ScanLanes<Work, kTwoSided>;
  using typename L::F, typename L::Key, typename L::Keys;
  using L::kLanes;

 public:
  static constexpr int kDrained = (kTwoSided ? 32 : 8) * kLanes, kMaxStaged = kDrained + L::kStep;
  static_assert(kMaxStaged <= kMaxSummedVectors * kLanes);

  Key staged[kMaxStaged + kLanes];

  Key begin(const Job& job, int64_t index) {
    index_ = index, num_found_ = 0, spread_too_far_ = false;
    const Record<Work>& record = job.record<Work>(index);
    own_.low = record.low, own_.high = record.high, own_.largest = record.largest;
    own_.above = own_.at_high = 0;
    own_.nonfinite = read_atomically(record.nonfinite);
    if (kTwoSided) own_.sum = {};
    counts_ties_ = record.low > 0 && read_atomically(record.at_low) < job.k;
    return limit();
  }

  // Takes in the first `count` staged keys.
  __attribute__((noinline)) Key drain(const Job& job, int count) {
    simd::store_bytes(staged + count, Keys{});
    if (!spread_too_far_) {
      SumAbove<Work> sum(own_.high, own_.largest, own_.sum);
      sift(job, count, sum);
      spread_too_far_ = sum.spread_too_far;
    } else if constexpr (kTwoSided && !F::kWide) {
      LimbSum sum(own_.high, own_.sum);
      sift(job, count, sum);
    }
    if (num_found_ >= kPublished) publish(job);
    return limit();
  }

  void end(const Job& job) {
    Record<Work>& record = job.record<Work>(index_);
    publish(job);
    if (own_.nonfinite) __atomic_store_n(&record.nonfinite, 1, __ATOMIC_RELAXED);
    if (!kTwoSided) return;
    add_atomically(record.above, own_.above);
    add_atomically(record.at_high, own_.at_high);
    for (int i = 0; i < F::kLimbs; ++i) add_atomically(record.sum.limbs[i], own_.sum.limbs[i]);
  }

 private:
  // Candidates for each atomic, which takes 100 ns across cores.
  static constexpr int kPublished = (kTwoSided ? 512 : 1024) / sizeof(Key);

  template <class T>
  static T add_atomically(T& total, T amount) { return amount ? __atomic_fetch_add(&total, amount, __ATOMIC_RELAXED) : 0; }
  static int64_t read_atomically(const int64_t& word) { return __atomic_load_n(&word, __ATOMIC_RELAXED); }

  Key limit() const { return own_.nonfinite ? F::kMagnitude : own_.low - counts_ties_; }

  template <class Sum>
  DIMKRUM_INLINE void sift(const Job& job, int count, Sum& sum) {
    const auto for_each = [&](auto visit) DIMKRUM_INLINE_LAMBDA {
      for (int at = 0; at < count; at += kLanes) visit(simd::load_bytes<Keys>(staged + at));
    };
    const Keys low = L::all(own_.low), high = L::all(own_.high);
    const bool only_sums = kTwoSided && own_.high == 0;  // nothing is between, and zeros need no count
    Keys most{}, at_low{}, at_high{};
    int num_found = num_found_;
    for_each([&](Keys gaps) DIMKRUM_INLINE_LAMBDA {
      most = max_of(most, gaps);
      if constexpr (kTwoSided) sum.add(gaps);
      if (only_sums) return;
      num_found += simd::compress(found_ + num_found, gaps, simd::between_bits(gaps, low, high));
      simd::add_where(gaps == low, at_low, 1), simd::add_where(gaps == high, at_high, 1);
    });
    num_found_ = num_found;
    if (simd::greater_bits(most, L::all(F::kInfinity - 1))) {
      own_.nonfinite = 1;
      return;
    }
    if constexpr (kTwoSided) {
      own_.above += sum.finish(for_each);
      if (own_.low < own_.high) own_.at_high += L::total(at_high);
    }
    // K ties prove all that ties can, so later ones need not be staged.
    if (const int64_t more = counts_ties_ ? L::total(at_low) : 0)
      counts_ties_ = add_atomically(job.record<Work>(index_).at_low, more) + more < job.k;
  }

  void publish(const Job& job) {
    const int count = std::exchange(num_found_, 0);
    const int64_t at = add_atomically<int64_t>(job.record<Work>(index_).between, count);
    if (at + count <= job.capacity) memcpy(job.keys<Work>(index_) + at, found_, count * sizeof(Key));
  }

  int64_t index_;
  int num_found_;
  bool counts_ties_, spread_too_far_;
  Record<Work> own_;
  Key found_[kPublished + kMaxStaged + kLanes];
};

}  // namespace dimkrum::topk
