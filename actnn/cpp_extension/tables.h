// The float tables that packing and unpacking read, made from vectors of any type.
#pragma once

#include "arguments.h"

namespace {

constexpr int kMostTables = 2;
constexpr float kLeastScale = 0x1p-100f;  // its reciprocal is finite
constexpr float kLargestScale = 0x1p110f;  // sums of its multiples are finite

inline int check_tables(const actnn_table* tables, int count) {
  if (count < 1 || count > kMostTables) return ACTNN_BAD_ARGUMENT;
  for (const actnn_table* each = tables; each < tables + count; ++each)
    if (!each->table || !is_extent(each->channels) || !is_dtype(each->dtype) ||
        each->how < ACTNN_COPY || each->how > ACTNN_INVERSE_SCALES)
      return ACTNN_BAD_ARGUMENT;
  return ACTNN_OK;
}

ACTNN_INLINE float finite_or_one(float x) { return fabsf(x) <= kLargest<float> ? x : 1.0f; }

template <class T, class Access>
ACTNN_KERNEL_STEP void fill_channel(const actnn_table& job, int64_t channel) {
  float shift = job.shifts ? Access::load(static_cast<const T*>(job.shifts) + channel) : 0.0f;
  float factor = job.factors ? Access::load(static_cast<const T*>(job.factors) + channel) : 1.0f;
  if (job.how == ACTNN_INVERT || job.how == ACTNN_INVERSE_SCALES) factor = 1.0f / factor;
  if (job.how >= ACTNN_SCALES && factor < kLeastScale) factor = kLeastScale;
  if (job.how == ACTNN_SCALES) {
    shift = finite_or_one(shift);
    factor = finite_or_one(factor);
  }
  // A norm's output is made from these: 0 where its variance has overflowed, and NaN where it is.
  if (job.how == ACTNN_INVERSE_SCALES && factor > kLargestScale) factor = kLargestScale;
  job.table[channel] = shift;
  job.table[job.channels + channel] = factor;
}

}  // namespace
