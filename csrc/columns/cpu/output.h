// Writes float64 results in the dtype that the caller wants.
#pragma once

#include "columns/columns.h"
#include "columns/cpu/vectors.h"

namespace dimkrum::columns {

// Rounds `count` results to nearest, within the dtype's finite range, and stores them from place `offset`.
void write_results(Output out, int64_t offset, const Wide* results, int64_t count);

}  // namespace dimkrum::columns
