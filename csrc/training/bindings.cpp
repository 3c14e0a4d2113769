#include "common/binding.h"
#include "training/training.h"

DIMKRUM_PASS_BY_NAME(dimkrum::training::Model, FIELD(weights), FIELD(num_weights), FIELD(encoder), FIELD(is_float64),
                     FIELD(in_16_bits), FIELD(vocab_size), FIELD(embedding_dim), FIELD(width), FIELD(hidden),
                     FIELD(num_classes), FIELD(windows), FIELD(num_windows));
DIMKRUM_PASS_BY_NAME(dimkrum::training::Examples, FIELD(tokens), FIELD(labels), FIELD(count), FIELD(length),
                     FIELD(batch_size));
DIMKRUM_PASS_BY_NAME(dimkrum::training::AdamTables, FIELD(step_size), FIELD(root_correction), FIELD(drift_scale),
                     FIELD(drift_terms), FIELD(drift_coefficients), FIELD(max_terms));
DIMKRUM_PASS_BY_NAME(dimkrum::training::Client, FIELD(update), FIELD(first_moment), FIELD(second_moment), FIELD(anchor),
                     FIELD(radius), FIELD(gradient_mask), FIELD(steps_taken), FIELD(dropout_seed));
DIMKRUM_PASS_BY_NAME(dimkrum::training::TunedRows, FIELD(tokens), FIELD(count), FIELD(keep_norm), FIELD(values));

PYBIND11_MODULE(training, module) {
  using namespace dimkrum::training;
  using dimkrum::ReleaseGil;

  // Local, since each SIMD level's module has its own.
  pybind11::enum_<Encoder>(module, "Encoder", pybind11::module_local())
      .value("TextCNN", Encoder::kConvolution)
      .value("BiGRU", Encoder::kGru)
      .value("BiLSTM", Encoder::kLstm);
  module.def("offers_16_bits", &offers_16_bits);
  module.def("train", &train, ReleaseGil());
  module.def("evaluate", &evaluate, ReleaseGil());
  module.def("tune_rows", &tune_rows, ReleaseGil());
}
