// The scan of a job with `by_outliers`.
#pragma once

#include "topk/job.h"

namespace dimkrum::topk {

void scan_outliers(const Block& block, const Job& job, const Context& context);

}  // namespace dimkrum::topk
