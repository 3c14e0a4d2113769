// Trains and evaluates the built-in text models on one thread; Python runs one call for each client.
// dimkrum/simulation/training/cpu.py checks every argument and fills these structs.
#pragma once

#include <cstdint>

namespace dimkrum::training {

enum class Encoder : int64_t { kConvolution, kGru, kLstm };

struct Model {
  const void* weights;  // like every other vector, in the order of the model's state dict
  int64_t num_weights;
  Encoder encoder;
  bool is_float64;
  bool in_16_bits;  // for the convolutions' forward products, or all recurrent ones; only if offers_16_bits()
  int64_t vocab_size, embedding_dim;
  int64_t width;   // filters for each window, or the size of a recurrent state
  int64_t hidden;  // 0 for a head with no hidden layer
  int64_t num_classes;
  const int64_t* windows;
  int64_t num_windows;
};

// Consecutive batches of texts. Only the last batch may be short.
struct Examples {
  const int32_t* tokens;  // (count, length)
  const int64_t* labels;
  int64_t count, length, batch_size;
};

// The AdamTables of idle_adam.py, indexed by step.
struct AdamTables {
  const void *step_size, *root_correction, *drift_scale;
  const int32_t* drift_terms;
  const void* drift_coefficients;
  int64_t max_terms;
};

struct Client {
  void *update, *first_moment, *second_moment;
  const void *anchor, *radius, *gradient_mask;  // null where unconstrained; the mask holds 0 or 1
  int64_t steps_taken;
  uint64_t dropout_seed;
};

// The rows that the EP attack tunes.
struct TunedRows {
  const int64_t* tokens;
  int64_t count;
  bool keep_norm;
  void* values;  // (count, embedding_dim), written
};

// Whether this module, on this processor, multiplies faster in 16 bits than in float32.
bool offers_16_bits();

// One round. Writes the client's update and advances its moments.
void train(Model model, Examples examples, AdamTables tables, Client client, double dropout, double penalty);

// Writes (count, num_classes) logits to the address `logits`.
void evaluate(Model model, Examples examples, uintptr_t logits);

// Trains some embedding rows alone, with a fresh Adam.
void tune_rows(Model model, Examples examples, AdamTables tables, TunedRows rows);

}  // namespace dimkrum::training
