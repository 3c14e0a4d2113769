// A batch of texts, rewritten over its distinct tokens, so that each is embedded and projected once.
#pragma once

#include <vector>

#include "common/portability.h"
#include "training/training.h"

namespace dimkrum::training {

constexpr int32_t kPad = 0;

struct Batch {
  std::vector<int32_t> tokens;   // by slot; slot 0 is always kPad, whose embedding is zero
  std::vector<int32_t> slots;    // (size, padded_length): the texts, with slots in place of tokens
  std::vector<int32_t> lengths;  // up to and including each text's last token that is not kPad
  std::vector<int32_t> slots_from;  // by position: only this many first slots occur there or later
  int64_t padded_length = 0;
  const int64_t* labels = nullptr;

  int64_t size() const { return lengths.size(); }
  int64_t num_slots() const { return tokens.size(); }
  const int32_t* text(int64_t example) const { return slots.data() + example * padded_length; }
};

class BatchReader {
 public:
  BatchReader(const Examples& examples, int64_t vocab_size) : examples_(examples), slot_of_token_(vocab_size) {}

  int64_t num_batches() const { return ceil_div(examples_.count, examples_.batch_size); }

  // Valid until the next call.
  const Batch& read(int64_t index) {
    const int64_t first = index * examples_.batch_size, length = examples_.length;
    const int64_t size = min_of(examples_.batch_size, examples_.count - first);
    for (int32_t token : batch_.tokens) slot_of_token_[token] = 0;
    batch_.tokens.assign(1, kPad);
    batch_.slots.assign(size * length, 0);
    batch_.lengths.resize(size);
    batch_.slots_from.assign(length, 1);
    batch_.padded_length = length;
    batch_.labels = examples_.labels ? examples_.labels + first : nullptr;

    const int32_t* texts = examples_.tokens + first * length;
    int64_t longest = 0;
    for (int64_t example = 0; example < size; ++example) {
      int32_t end = 0;
      for (int32_t position = 0; position < length; ++position)
        end = max_of(end, texts[example * length + position] == kPad ? 0 : position + 1);
      batch_.lengths[example] = end;
      longest = max_of<int64_t>(longest, end);
    }
    // Slots are numbered from the last position back, which is what makes slots_from a prefix.
    for (int64_t position = longest - 1; position >= 0; --position) {
      for (int64_t at = position; at < size * length; at += length) {
        if (texts[at] == kPad) continue;
        int32_t& slot = slot_of_token_[texts[at]];
        if (slot == 0) {
          slot = batch_.num_slots();
          batch_.tokens.push_back(texts[at]);
        }
        batch_.slots[at] = slot;
      }
      batch_.slots_from[position] = batch_.num_slots();
    }
    return batch_;
  }

 private:
  Examples examples_;
  std::vector<int32_t> slot_of_token_;
  Batch batch_;
};

}  // namespace dimkrum::training
