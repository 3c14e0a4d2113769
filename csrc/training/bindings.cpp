#include "common/binding.h"
#include "training/training.h"

DIMKRUM_PASS_AS_WORDS(dimkrum::training::Model);
DIMKRUM_PASS_AS_WORDS(dimkrum::training::Examples);
DIMKRUM_PASS_AS_WORDS(dimkrum::training::AdamTables);
DIMKRUM_PASS_AS_WORDS(dimkrum::training::Client);
DIMKRUM_PASS_AS_WORDS(dimkrum::training::TunedRows);

PYBIND11_MODULE(training, module) {
  using namespace dimkrum::training;
  using dimkrum::ReleaseGil;

  module.def("offers_bfloat16", &offers_bfloat16);
  module.def("train", &train, ReleaseGil());
  module.def("evaluate", &evaluate, ReleaseGil());
  module.def("tune_rows", &tune_rows, ReleaseGil());
}
