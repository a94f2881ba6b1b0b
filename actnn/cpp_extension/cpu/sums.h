// The sums behind the scales of a matrix, as loops that a compiler can vectorise.
#pragma once

#include "../scales.h"
#include "conversions.h"

namespace {

template <class T>
void scale_rows(const ScalesJob& job, int64_t first, int64_t end) {
  constexpr int kSums = 32;  // independent ones, since a compiler may not reorder a sum
  for (int64_t row = first; row < end; ++row) {
    const T* x = static_cast<const T*>(job.values) + row * job.width;
    float squares[kSums] = {}, total = 0;
    int64_t at = 0;
    for (; at + kSums <= job.width; at += kSums)
      for (int k = 0; k < kSums; ++k) squares[k] += to_float(x[at + k]) * to_float(x[at + k]);
    for (; at < job.width; ++at) total += to_float(x[at]) * to_float(x[at]);
    for (float each : squares) total += each;
    store_row(job, row, total);
  }
}

template <class T>
void scale_columns(const ScalesJob& job, int64_t first, int64_t end) {
  for (int64_t group = first; group < end; ++group) {
    const int count = int(least(kGroup, job.width - group * kGroup));
    float sums[kGroup] = {}, squares[kGroup] = {};
    for (int64_t row = 0; row < job.rows; row += job.stride) {
      const RowTerms terms = terms_of(job, row);
      const T* values = static_cast<const T*>(job.values) + row * job.width + group * kGroup;
      for (int i = 0; i < count; ++i) {
        const float x = affine<true>(to_float(values[i]), terms.centre, terms.factor);
        sums[i] += x, squares[i] += x * x;
      }
    }
    for (int i = 0; i < count; ++i) store_column(job, group * kGroup + i, sums[i], squares[i]);
  }
}

}  // namespace
