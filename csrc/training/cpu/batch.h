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
    batch_.lengths.assign(size, 0);
    batch_.padded_length = length;
    batch_.labels = examples_.labels ? examples_.labels + first : nullptr;

    for (int64_t example = 0; example < size; ++example) {
      const int32_t* text = examples_.tokens + (first + example) * length;
      for (int64_t position = 0; position < length; ++position) {
        if (text[position] == kPad) continue;
        int32_t& slot = slot_of_token_[text[position]];
        if (slot == 0) {
          slot = batch_.num_slots();
          batch_.tokens.push_back(text[position]);
        }
        batch_.slots[example * length + position] = slot;
        batch_.lengths[example] = position + 1;
      }
    }
    return batch_;
  }

 private:
  Examples examples_;
  std::vector<int32_t> slot_of_token_;
  Batch batch_;
};

}  // namespace dimkrum::training
