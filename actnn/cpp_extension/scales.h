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

ACTNN_INLINE float finite_or_one(float x) { return fabsf(x) <= kLargest<BFloat16> ? x : 1.0f; }

// A column's scale is a float32 whose low half is its centre, as a bfloat16. So a GPU unpacks both
// with one shift. What cancels in the variance lies far below the floor.
ACTNN_INLINE void store_column(const ColumnsJob& job, int64_t column, float sum, float squares,
                               float floor) {
  const float mean = sum / float(job.rows), variance = squares / float(job.rows) - mean * mean;
  const uint32_t centre = nearest_bfloat16(finite_or_one(mean));
  const float wanted = finite_or_one(variance <= floor * floor ? floor : sqrtf(variance));
  const uint32_t high = (bit_cast<uint32_t>(wanted) - centre + 0x8000u) & 0xFFFF0000u;
  job.table[column] = bit_cast<float>(high | centre);
  job.terms[column] = bit_cast<float>(centre << 16);
  job.terms[job.width + column] = 1 / job.table[column];
}

}  // namespace
