#include "common/binding.h"
#include "topk/job.h"

DIMKRUM_PASS_BY_NAME(dimkrum::topk::Plan, FIELD(wide), FIELD(d), FIELD(k), FIELD(num_samples), FIELD(stride),
                     FIELD(num_groups), FIELD(low_rank), FIELD(high_rank), FIELD(capacity), FIELD(by_outliers));
DIMKRUM_PASS_BY_NAME(dimkrum::topk::Job, BASE(plan, dimkrum::topk::Plan), FIELD(num_clients), FIELD(split),
                     FIELD(num_pairs), FIELD(seed), FIELD(sample), FIELD(records), FIELD(candidates), FIELD(spreads));
DIMKRUM_PASS_BY_NAME(dimkrum::topk::Output, FIELD(distances), FIELD(sampled_squares), FIELD(n), FIELD(first_row),
                     FIELD(first_partner), FIELD(any_failed));

namespace {

pybind11::list supported_levels() {
  pybind11::list levels;
#if defined(__x86_64__)
  // Every processor with AVX2, FMA and BMI2 also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    levels.append("avx512");
  if (avx2) levels.append("avx2");
#endif
  levels.append("portable");
  return levels;
}

}  // namespace

PYBIND11_MODULE(topk, module) {
  using dimkrum::ReleaseGil;
  module.def("sample", &dimkrum::topk::sample, ReleaseGil());
  module.def("bracket", &dimkrum::topk::bracket, ReleaseGil());
  module.def("scan", &dimkrum::topk::scan, ReleaseGil());
  module.def("select", &dimkrum::topk::select, ReleaseGil());
  module.def("why_unusable", &dimkrum::topk::why_unusable);
  module.def("runs_on_host", &dimkrum::topk::runs_on_host);
  module.def("supported_levels", &supported_levels);
}
