// The arguments of some functions in actnn.h, as the kernels of both libraries take them.
#pragma once

#include <stdint.h>

struct PackMaskJob {
  int dtype;
  int64_t count;
  const void* values;
  float low, high;
  void* relu;
  bool keep_negative_zero;
  uint8_t* mask;
};

struct ApplyMaskJob {
  int dtype;
  int64_t count;
  const void* values;
  const uint8_t* mask;
  int64_t start;
  float on, off;
  void* out;
};

struct ScalesJob {
  int dtype;
  int64_t rows, width;
  const void* values;
  const float* moments;
  uint16_t *row_table, *column_table;
  int64_t stride;      // between sampled rows. These three are worked out by `prepare`.
  float share, floor;  // of one sampled row, and of a column's scale
};
