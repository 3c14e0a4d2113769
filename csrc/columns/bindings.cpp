#include "columns/arguments.h"

DIMKRUM_PASS_BY_NAME(dimkrum::columns::Limits, FIELD(num_threads), FIELD(scratch_bytes));
DIMKRUM_PASS_BY_NAME(dimkrum::columns::Window, FIELD(first), FIELD(length));
DIMKRUM_PASS_BY_NAME(dimkrum::columns::Cutoffs, FIELD(residual), FIELD(confidence));
DIMKRUM_PASS_BY_NAME(dimkrum::columns::Vote, FIELD(margin), FIELD(trim), FIELD(reverses), FIELD(has_origin));
DIMKRUM_PASS_BY_NAME(dimkrum::columns::Brackets, FIELD(low), FIELD(high), FIELD(shift), FIELD(num_bins));

PYBIND11_MODULE(columns, module) {
  using dimkrum::ReleaseGil;
  module.def("weighted_sums", &dimkrum::columns::weighted_sums, ReleaseGil());
  module.def("dense_sums", &dimkrum::columns::dense_sums, ReleaseGil());
  module.def("distances_to_sum", &dimkrum::columns::distances_to_sum, ReleaseGil());
  module.def("pair_sums", &dimkrum::columns::pair_sums, ReleaseGil());
  module.def("products_with", &dimkrum::columns::products_with, ReleaseGil());
  module.def("take_columns", &dimkrum::columns::take_columns, ReleaseGil());
  module.def("raise_peaks", &dimkrum::columns::raise_peaks, ReleaseGil());
  module.def("voted_mean", &dimkrum::columns::voted_mean, ReleaseGil());
  module.def("tally_signs", &dimkrum::columns::tally_signs, ReleaseGil());
  module.def("window_mean", &dimkrum::columns::window_mean, ReleaseGil());
  module.def("residual_confidence", &dimkrum::columns::residual_confidence, ReleaseGil());
  module.def("corrected_sum", &dimkrum::columns::corrected_sum, ReleaseGil());
}
