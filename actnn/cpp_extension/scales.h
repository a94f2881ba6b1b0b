// The centres and scales of a matrix's columns, but for the sums, whose order each back end
// chooses. So they may differ in the last bit; unpacking undoes whichever were used.
#pragma once

#include "arithmetic.h"

namespace {

constexpr float kLeastLength = 0x1p-63f;  // the squares of a shorter row may underflow
constexpr float kLeastInverse = 0x1p-110f, kLargestInverse = 0x1p100f;

struct RowTerms {
  float centre, factor;
};

ACTNN_INLINE RowTerms by_length(float length) {
  return {0.0f, length < kLeastLength       ? 1 / kLeastLength
                : length <= kLargest<float> ? 1 / length
                                            : 1.0f};
}

// For any `how` but kByOwnLengths.
template <class Access>
ACTNN_INLINE RowTerms given_terms(const ColumnsJob& job, int64_t row) {
  if (job.how == kAsTheyAre) return {0.0f, 1.0f};
  float centre = 0, size = 0;
  with_dtype(job.moment_dtype, [&](auto t) {
    typedef decltype(t) T;
    const int64_t at = row * job.moment_stride;
    if (job.centres) centre = Access::load(static_cast<const T*>(job.centres) + at);
    size = Access::load(static_cast<const T*>(job.sizes) + at);
  });
  if (job.how == kByLengths) return by_length(size);
  return {centre, size < kLeastInverse     ? kLeastInverse
                  : size > kLargestInverse ? kLargestInverse
                                           : size};
}

// The least scale. It covers columns that are quiet in the sample but not elsewhere.
ACTNN_INLINE float floor_of(const ColumnsJob& job, float all_squares) {
  if (job.how == kByMoments) return 1.0f / 3;
  if (job.how != kAsTheyAre) return 1 / sqrtf(float(job.width)) / 3;
  const float size = sqrtf(all_squares / float(job.rows) / float(job.width));
  return size > 0 ? size / 3 : 1.0f;
}

// The nearest bfloat16, or 1 if that is not finite.
ACTNN_INLINE uint16_t table_entry(float x) {
  return nearest_bfloat16(fabsf(x) <= kLargest<BFloat16> ? x : 1.0f);
}

// What cancels in the variance lies far below the floor.
ACTNN_INLINE void store_column(const ColumnsJob& job, int64_t column, float sum, float squares,
                               float floor) {
  const float mean = sum / float(job.rows), variance = squares / float(job.rows) - mean * mean;
  const uint16_t centre = table_entry(mean);
  const uint16_t scale = table_entry(variance <= floor * floor ? floor : sqrtf(variance));
  job.table[column] = centre, job.table[job.width + column] = scale;
  job.terms[column] = bit_cast<float>(uint32_t(centre) << 16);
  job.terms[job.width + column] = 1 / bit_cast<float>(uint32_t(scale) << 16);
}

}  // namespace
