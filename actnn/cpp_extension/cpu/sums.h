// The sums behind the scales of a matrix's columns, as loops that a compiler can vectorise.
#pragma once

#include "../scales.h"
#include "groups.h"

namespace {

// Rows are read whole where their lengths are needed, and then lie in the cache for the columns.
template <class Isa, class T>
void scale_columns(const ColumnsJob& job) {
  float* __restrict sums = job.terms, * __restrict squares = job.terms + job.width;
  memset(job.terms, 0, 2 * job.width * sizeof(float));
  alignas(32) float buffer[kGroup];
  for (int64_t row = 0; row < job.rows; ++row) {
    const auto for_each_group = [&](auto body) {
      const T* values = static_cast<const T*>(job.values) + row * job.stride;
      for (int64_t at = 0; at < job.width; at += kGroup) {
        const int count = int(least(kGroup, job.width - at));
        body(at, count, widen_group<Isa>(values + at, count, buffer));
      }
    };
    float total = 0;
    if (job.how == kByOwnLengths)
      for_each_group([&](int64_t, int count, const float* x) { total += sum_of(x, x, count); });
    const RowTerms terms =
        job.how == kByOwnLengths ? by_length(sqrtf(total)) : given_terms<HostAccess>(job, row);
    for_each_group([&](int64_t at, int count, const float* x) {
      for (int i = 0; i < count; ++i) {
        const float y = (x[i] - terms.centre) * terms.factor;
        sums[at + i] += y, squares[at + i] += y * y;
      }
    });
  }
  const float floor = floor_of(job, sum_of(squares, nullptr, job.width));
  for (int64_t column = 0; column < job.width; ++column)
    store_column(job, column, job.terms[column], job.terms[job.width + column], floor);
}

}  // namespace
