// The table of kernels for one instruction set.
#pragma once

#include "interpreter.h"
#include "sums.h"

namespace {

template <class Isa>
constexpr Kernels kernels_for() {
  return {
      [](const ProgramJob& job, int64_t first, int64_t end) {
        Interpreter<Isa>(job).run(first, end);
      },
      [](const PackMaskJob& job, int64_t first, int64_t end) {
        with_dtype(job.dtype, [&](auto t) { pack_mask_groups<Isa, decltype(t)>(job, first, end); });
      },
      [](const ApplyMaskJob& job, int64_t first, int64_t end) {
        with_dtype(job.dtype,
                   [&](auto t) { apply_mask_groups<Isa, decltype(t)>(job, first, end); });
      },
      [](const ColumnsJob& job) {
        with_dtype(job.dtype, [&](auto t) { scale_columns<Isa, decltype(t)>(job); });
      },
  };
}

}  // namespace
