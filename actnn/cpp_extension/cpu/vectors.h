// Vectors of floats in the compiler's own notation, as wide as the file is compiled for.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../functions.h"
#include "conversions.h"

namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Bits __attribute__((vector_size(4 * kWidth)));

ACTNN_INLINE Floats spread_out(float x) { return x - Floats{}; }

ACTNN_INLINE Floats read_vector(const float* in) {
  Floats x;
  memcpy(&x, in, sizeof x);
  return x;
}

ACTNN_INLINE void write_vector(float* out, Floats x) { memcpy(out, &x, sizeof x); }

struct VectorBasics {
  typedef Floats Value;

  static ACTNN_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7FFFFFFFu); }
  static ACTNN_INLINE Floats reciprocal(Floats x) { return 1.0f / x; }

  static ACTNN_INLINE Floats clamp(Floats x, Floats low, Floats high) {
#if defined(__AVX512F__)  // these pass on a NaN in their second operand
    return _mm512_min_ps(high, _mm512_max_ps(low, x));
#elif defined(__AVX2__)
    return _mm256_min_ps(high, _mm256_max_ps(low, x));
#else
    const Floats raised = low > x ? low : x;
    return high < raised ? high : raised;
#endif
  }

  static ACTNN_INLINE Floats sqrt(Floats x) {
    for (int i = 0; i < kWidth; ++i) x[i] = sqrtf(x[i]);
    return x;
  }

  static ACTNN_INLINE Floats inverse_sqrt(Floats x) { return 1.0f / sqrt(x); }
  static ACTNN_INLINE Floats low_half(Floats x) { return Floats(Bits(x) << 16); }
  static ACTNN_INLINE Floats at_least(Floats x, Floats low) { return low > x ? low : x; }

  static ACTNN_INLINE Floats to_bfloat16(Floats x) {
    const Bits bits = Bits(x);
    return x == x ? Floats((bits + 0x7FFFu + (bits >> 16 & 1)) & 0xFFFF0000u) : x;
  }

  static ACTNN_INLINE Floats to_float16(Floats x) {
    for (int i = 0; i < kWidth; ++i) {
      Float16 half;
      assign(half, x[i]), x[i] = to_float(half);
    }
    return x;
  }

  // A power of two times a Taylor series. It gives 0 in place of subnormals, which are slow.
  static ACTNN_INLINE Floats exp(Floats given) {
    const Floats x = clamp(given, spread_out(-88.0f), spread_out(89.0f));
    const Floats shifted = x * 1.44269504f + (kRounder + 127), power = shifted - (kRounder + 127);
    const Floats r = (x - power * 0.693359375f) + power * 2.12194440e-4f, square = r * r;
    const Floats upper = (square * (1.0f / 720) + (r * (1.0f / 120) + 1.0f / 24)) * square;
    const Floats series = (upper + (r * (1.0f / 6) + 0.5f)) * square + r + 1.0f;
    return series * Floats(Bits(shifted) << 23);
  }
};

struct VectorFunctions : Functions<VectorBasics> {
  // Its far tail is 0, as in PyTorch's GELU. Otherwise a later product would meet subnormals.
  static ACTNN_INLINE Floats normal_cdf(Floats x, Floats bell) {
    const Floats cdf = Functions::normal_cdf(x, bell);
    return cdf < 3e-8f ? Floats{} : cdf;
  }
};

// Sums of a[i] * b[i], or of a[i] alone. They are independent, as a compiler may not reorder one.
ACTNN_INLINE float sum_of(const float* a, const float* b, int64_t count) {
  const auto term = [=](int64_t i) {
    return b ? read_vector(a + i) * read_vector(b + i) : read_vector(a + i);
  };
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kWidth <= count; i += 4 * kWidth)
    for (int k = 0; k < 4; ++k) sums[k] += term(i + k * kWidth);
  for (; i + kWidth <= count; i += kWidth) sums[0] += term(i);
  const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (int k = 0; k < kWidth / 2; ++k) total += sum[k] + sum[k + kWidth / 2];
  for (; i < count; ++i) total += b ? a[i] * b[i] : a[i];
  return total;
}

}  // namespace
