#include "columns/columns.h"
#include "common/binding.h"

DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Limits);
DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Output);
DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Terms);
DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Noise);
DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Window);
DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Cutoffs);
DIMKRUM_PASS_AS_WORDS(dimkrum::columns::Doubles);

PYBIND11_MODULE(columns, module) {
  using dimkrum::ReleaseGil;
  module.def("weighted_sums", &dimkrum::columns::weighted_sums, ReleaseGil());
  module.def("dense_sums", &dimkrum::columns::dense_sums, ReleaseGil());
  module.def("distances_to_sum", &dimkrum::columns::distances_to_sum, ReleaseGil());
  module.def("pair_sums", &dimkrum::columns::pair_sums, ReleaseGil());
  module.def("window_mean", &dimkrum::columns::window_mean, ReleaseGil());
  module.def("residual_confidence", &dimkrum::columns::residual_confidence, ReleaseGil());
  module.def("corrected_sum", &dimkrum::columns::corrected_sum, ReleaseGil());
}
