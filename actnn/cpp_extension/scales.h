// The centres and scales of a matrix's rows and columns, but for the sums, whose order each back
// end chooses. So they may differ in the last bit; unpacking undoes whichever were used.
#pragma once

#include "arguments.h"
#include "jobs.h"

namespace {

constexpr int64_t kSampledRows = 128;
constexpr float kLeastLength = 0x1p-63f;  // the squares of a shorter row may underflow

inline int prepare(ScalesJob& job) {
  if (!is_dtype(job.dtype) || !is_extent(job.rows) || !is_extent(job.width) ||
      job.rows > kMostElements / job.width || !job.moments == !job.row_table)
    return ACTNN_BAD_ARGUMENT;
  job.stride = job.rows / (2 * kSampledRows) * 2 + 1;  // odd, to walk through all positions
  job.share = 1.0f / float(ceil_div(job.rows, job.stride));
  // It covers columns that are quiet in the sample but not elsewhere.
  job.floor = (job.moments ? 1.0f : 1.0f / sqrtf(float(job.width))) / 3;
  return ACTNN_OK;
}

// The nearest bfloat16, or 1 if that is not finite.
ACTNN_INLINE uint16_t table_entry(float x) {
  return nearest_bfloat16(fabsf(x) <= kLargest<BFloat16> ? x : 1.0f);
}

ACTNN_INLINE void store_row(const ScalesJob& job, int64_t row, float squares) {
  const float length = sqrtf(squares);
  job.row_table[row] = 0;
  job.row_table[job.rows + row] = table_entry(length < kLeastLength ? kLeastLength : length);
}

struct RowTerms {
  float centre, factor;
};

ACTNN_INLINE RowTerms terms_of(const ScalesJob& job, int64_t row) {
  if (job.moments) return {job.moments[row], 1.0f / job.moments[job.rows + row]};
  return {0.0f, 1.0f / bit_cast<float>(uint32_t(job.row_table[job.rows + row]) << 16)};
}

// The rows have one size by now, so what cancels in the variance lies far below the floor.
ACTNN_INLINE void store_column(const ScalesJob& job, int64_t column, float sum, float squares) {
  const float centre = sum * job.share, variance = squares * job.share - centre * centre;
  const float scale = variance < job.floor * job.floor ? job.floor : sqrtf(variance);
  job.column_table[column] = table_entry(centre);
  job.column_table[job.width + column] = table_entry(scale);
}

}  // namespace
