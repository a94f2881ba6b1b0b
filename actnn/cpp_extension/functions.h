// The elementwise functions of a program, on a float or a vector of them. `Basic` provides that
// type, and the functions that are missing here. codec/programs/reference.py defines them.
#pragma once

#include "arithmetic.h"

// With their numbers of operands, in the order of FUNCTIONS in codec/programs/terms.py.
// clang-format off
#define ACTNN_FUNCTIONS(X)                                                                     \
  X(copy, 1) X(add, 2) X(subtract, 2) X(multiply, 2) X(divide, 2) X(multiply_add, 3)           \
  X(standardize, 3) X(clamp, 3) X(choose, 3) X(equal, 2) X(finite_or_one, 1) X(sqrt, 1)        \
  X(exp, 1) X(sigmoid, 1) X(tanh, 1) X(normal_cdf, 2) X(to_bfloat16, 1) X(to_float16, 1)       \
  X(reciprocal, 1) X(inverse_sqrt, 1) X(low_half, 1) X(at_least, 2)
// clang-format on

namespace {

template <class Basic>
struct Functions : Basic {
  typedef typename Basic::Value F;

  static ACTNN_INLINE F copy(F x) { return x; }
  static ACTNN_INLINE F add(F a, F b) { return a + b; }
  static ACTNN_INLINE F subtract(F a, F b) { return a - b; }
  static ACTNN_INLINE F multiply(F a, F b) { return a * b; }
  static ACTNN_INLINE F divide(F a, F b) { return a / b; }
  static ACTNN_INLINE F multiply_add(F a, F b, F c) { return a * b + c; }
  static ACTNN_INLINE F standardize(F x, F centre, F factor) { return (x - centre) * factor; }
  static ACTNN_INLINE F choose(F flag, F a, F b) { return flag != 0.0f ? a : b; }
  static ACTNN_INLINE F equal(F a, F b) { return a == b ? F{} + 1.0f : F{}; }
  static ACTNN_INLINE F finite_or_one(F x) { return size(x) <= kLargest<float> ? x : F{} + 1.0f; }
  static ACTNN_INLINE F sigmoid(F x) { return Basic::reciprocal(Basic::exp(-x) + 1.0f); }

  // Next to 0 the sigmoid would cancel, so the Taylor series stands in.
  static ACTNN_INLINE F tanh(F x) {
    const F square = x * x;
    const F series = ((square * (-17.0f / 315) + 2.0f / 15) * square - 1.0f / 3) * square * x + x;
    return square < 0.0625f ? series : sigmoid(x + x) * 2.0f - 1.0f;
  }

  // `bell` is exp(-x^2 / 2). Abramowitz and Stegun's formula 26.2.17, divided by the root of 2 pi.
  static ACTNN_INLINE F normal_cdf(F x, F bell) {
    const F t = Basic::reciprocal(size(x) * 0.2316419f + 1.0f);
    const F upper = (t * 0.530702714f - 0.726576013f) * t + 0.710706871f;
    const F tail = ((upper * t - 0.142248368f) * t + 0.127414796f) * t * bell;
    return x < 0.0f ? tail : 1.0f - tail;
  }

 private:
  static ACTNN_INLINE F size(F x) { return Basic::magnitude(x); }
};

}  // namespace
