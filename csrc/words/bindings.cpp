#include "common/binding.h"
#include "words/words.h"

DIMKRUM_PASS_BY_NAME(dimkrum::words::Filters, FIELD(values), FIELD(count), FIELD(width), FIELD(units));
DIMKRUM_PASS_BY_NAME(dimkrum::words::Table, FIELD(rows), FIELD(count), FIELD(squares));

PYBIND11_MODULE(words, module) {
  module.def("pack", &dimkrum::words::pack, dimkrum::ReleaseGil());
  module.def("filtered_squares", &dimkrum::words::filtered_squares, dimkrum::ReleaseGil());
}
