// One thread's surviving gaps on their way to their pairs. Writing each to one of thousands of pairs would miss the
// cache every time, so they are logged by one client of the pair, and a full log is dealt out by the other.
#pragma once

#include <utility>

#include "topk/cpu/places.h"
#include "topk/cpu/pruning.h"

namespace dimkrum::topk {

template <class Work>
class Survivors : KeyLanes<Work> {
  using L = KeyLanes<Work>;
  using typename L::Key;
  using L::kLanes;
  using Candidates = PrunedCandidates<Work>;
  static constexpr unsigned kFullLog = 8192 / sizeof(Work), kFullHand = 512 / sizeof(Work);

 public:
  // Those who append may write this far past the end of a log.
  static constexpr unsigned kSpare = kSide + 2 * kLanes;

  struct Log {
    Work differences[kFullLog + kSpare];  // with either sign
    uint8_t partners[kFullLog + kSpare];  // counted from the start of their side
  };

  Key limits[kSide * kSide];  // by pair_number
  Log logs[kPlaces];

  void begin(const Job& job, const Places& places) {
    job_ = &job, places_ = places;
    places.for_each_pair([&](unsigned a, unsigned b) {
      limits[pair_number(a, b)] = Candidates(job, places.pair_index(job, a, b)).limit();
    });
  }

  DIMKRUM_INLINE size_t size(size_t place) const { return sizes_[place]; }

  DIMKRUM_INLINE void grow_to(size_t place, size_t size) {
    sizes_[place] = size;
    if (__builtin_expect(size >= kFullLog, 0)) deal(place);
  }

  void end() {
    places_.for_each([&](unsigned place) { deal(place); });
  }

 private:
  __attribute__((noinline)) void deal(unsigned place) {
    const unsigned side = places_.other_side(place / kSide), first = side * kSide, count = places_.count[side];
    const Log& log = logs[place];
    int64_t pairs[kSide];
    for (unsigned partner = 0; partner < count; ++partner) {
      pairs[partner] = first + partner == place ? 0 : places_.pair_index(*job_, place, first + partner);
      Candidates::prefetch_record(*job_, pairs[partner]);
    }
    uint8_t held[kSide] = {};
    const auto publish = [&](size_t partner) {
      simd::store_bytes(hands_[partner] + held[partner], simd::Vec<Work>{});
      Candidates candidates(*job_, pairs[partner]);
      candidates.add(hands_[partner], std::exchange(held[partner], 0));
      limits[pair_number(place, first + partner)] = candidates.limit();
    };
    for (size_t i = 0, size = std::exchange(sizes_[place], 0); i < size; ++i) {
      const size_t partner = log.partners[i], at = held[partner]++;
      hands_[partner][at] = log.differences[i];
      if (__builtin_expect(at + 1 == kFullHand, 0)) publish(partner);
    }
    constexpr unsigned kAhead = 4;
    for (unsigned partner = 0; partner < count + kAhead; ++partner) {
      if (partner < count) Candidates::prefetch_room(*job_, pairs[partner]);
      if (partner >= kAhead && held[partner - kAhead]) publish(partner - kAhead);
    }
  }

  alignas(simd::kLineBytes) Work hands_[kSide][kFullHand + simd::kLineBytes / sizeof(Work)];
  uint32_t sizes_[kPlaces] = {};
  const Job* job_;
  Places places_;
};

}  // namespace dimkrum::topk
