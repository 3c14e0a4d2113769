// The kernel behind dimkrum/ops/powers.py.
#pragma once

#include <cstdint>

namespace dimkrum::words {

struct Filters {
  float* values;  // (count, width, width), lower triangular
  int64_t count, width;
  float* units;  // (count, width)
};

struct Table {
  const float* rows;  // (count, the filters' width)
  int64_t count;
  float* squares;  // (count, the filters' count)
};

// Rewrites the values in the form that this processor multiplies fastest, and sets what 1 stands for in each row.
void pack(Filters filters);

// Sets squares[w][i] to |F_i e_w|^2, for each packed filter F_i and each row e_w of the table.
void filtered_squares(Filters filters, Table table, int num_threads);

}  // namespace dimkrum::words
