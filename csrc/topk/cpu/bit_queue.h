// Visits the set bits of many sparse words. A loop over each word's bits would mispredict once a word, so a word
// gives up one bit at a time, and goes to the back of the queue while it has more.
#pragma once

#include "common/portability.h"

namespace dimkrum::topk {

template <unsigned kCapacity>
class BitQueue {
  static_assert((kCapacity & (kCapacity - 1)) == 0);

 public:
  struct Entry { uint64_t bits, tag; };

  // `room` has kCapacity entries, which is more than are ever pushed.
  DIMKRUM_INLINE explicit BitQueue(Entry* room) : entries_(room) {}

  DIMKRUM_INLINE void push(uint64_t bits, unsigned tag) {
    entries_[tail_ % kCapacity] = {bits, tag};
    tail_ += bits != 0;
  }

  // Calls visit(tag, position of the bit), in no useful order.
  template <class Visit>
  DIMKRUM_INLINE void drain(Visit visit) {
    for (unsigned head = 0; head != tail_; ++head) {
      const auto [bits, tag] = entries_[head % kCapacity];
      push(bits & (bits - 1), tag);
      visit(unsigned(tag), unsigned(__builtin_ctzll(bits)));
    }
    tail_ = 0;
  }

 private:
  Entry* entries_;
  unsigned tail_ = 0;
};

}  // namespace dimkrum::topk
