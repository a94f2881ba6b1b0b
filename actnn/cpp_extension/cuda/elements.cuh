// Moving eight neighbouring elements between memory and float registers.
#pragma once

#include "../functions.h"

namespace {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

// Unlike fminf and fmaxf these pass a NaN on, in one instruction from Ampere onwards.
ACTNN_INLINE float min_or_nan(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

ACTNN_INLINE float max_or_nan(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// The 16-bit types travel as pairs in a word.
ACTNN_INLINE float2 widen(BFloat16, uint32_t pair) {
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000u)};
}

#ifdef __CUDA_ARCH__  // NVRTC has no cuda_fp16.h; the emulation brings these along
ACTNN_INLINE float2 widen(Float16, uint32_t pair) {
  float2 x;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(x.x), "=f"(x.y)
      : "r"(pair));
  return x;
}

ACTNN_INLINE uint32_t narrow(Float16, float a, float b) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(a), "f"(b));
#endif
  return pair;
}
#endif

ACTNN_INLINE uint32_t narrow(BFloat16, float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  return pair;
#else
  const auto one = [](float x) { return x != x ? 0x7FFFu : uint32_t(nearest_bfloat16(x)); };
  return one(a) | one(b) << 16;
#endif
}

// From Hopper on, a conversion clamps at no cost, and a NaN stays.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
constexpr bool kConversionSaturates = true;

ACTNN_INLINE uint32_t saturated(BFloat16, float a, float b) {
  uint32_t pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  return pair;
}

ACTNN_INLINE uint32_t saturated(Float16, float a, float b) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  return pair;
}
#else
constexpr bool kConversionSaturates = false;
#endif

ACTNN_INLINE float load_one(const float* in) { return *in; }
ACTNN_INLINE void store_one(float* out, float x) { *out = x; }

template <class T>
ACTNN_INLINE float load_one(const T* in) {
  return widen(T{}, in->bits).x;
}

template <class T>
ACTNN_INLINE void store_one(T* out, float x) {
  out->bits = uint16_t(narrow(T{}, x, x));
}

ACTNN_INLINE void load_wide(const float* in, float (&x)[8]) {
  const float4 a = reinterpret_cast<const float4*>(in)[0];
  const float4 b = reinterpret_cast<const float4*>(in)[1];
  x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

template <bool Saturates = false>
ACTNN_INLINE void store_wide(float* out, const float (&x)[8]) {
  reinterpret_cast<float4*>(out)[0] = float4{x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(out)[1] = float4{x[4], x[5], x[6], x[7]};
}

template <class T>
ACTNN_INLINE void load_wide(const T* in, float (&x)[8]) {
  const uint4 raw = *reinterpret_cast<const uint4*>(in);
  const uint32_t pairs[4] = {raw.x, raw.y, raw.z, raw.w};
  ACTNN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen(T{}, pairs[i]);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
}

template <bool Saturates = false, class T>
ACTNN_INLINE void store_wide(T* out, const float (&x)[8]) {
  const auto pair = [&](int i) {
    if constexpr (Saturates)
      return saturated(T{}, x[i], x[i + 1]);
    else
      return narrow(T{}, x[i], x[i + 1]);
  };
  *reinterpret_cast<uint4*>(out) = uint4{pair(0), pair(2), pair(4), pair(6)};
}

// For ragged ends and unaligned views. Elements from `count` on repeat the last one.
template <class T>
ACTNN_INLINE void load_narrow(const T* values, int64_t first, int64_t count, float (&x)[8]) {
  ACTNN_UNROLL
  for (int i = 0; i < 8; ++i) x[i] = load_one(values + least(first + i, count - 1));
}

template <class T>
ACTNN_INLINE void store_narrow(T* out, int64_t first, int64_t count, const float (&x)[8]) {
  ACTNN_UNROLL
  for (int i = 0; i < 8; ++i)
    if (first + i < count) store_one(out + first + i, x[i]);
}

template <class T>
ACTNN_INLINE void load_eight(const T* values, int64_t first, int64_t count, float (&x)[8]) {
  if (first + 8 <= count && is_aligned(values, 16))
    load_wide(values + first, x);
  else
    load_narrow(values, first, count, x);
}

template <class T>
ACTNN_INLINE void store_eight(T* out, int64_t first, int64_t count, const float (&x)[8]) {
  if (first + 8 <= count && is_aligned(out, 16))
    store_wide(out + first, x);
  else
    store_narrow(out, first, count, x);
}

// One instruction each. The usual functions spend three more on subnormal numbers.
#ifdef __CUDA_ARCH__
#define ACTNN_APPROXIMATE(instruction, x, exactly) \
  asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x))
#else
#define ACTNN_APPROXIMATE(instruction, x, exactly) x = exactly
#endif

struct DeviceBasics {
  typedef float Value;

  static ACTNN_INLINE float magnitude(float x) { return fabsf(x); }
  static ACTNN_INLINE float sqrt(float x) { return sqrtf(x); }
  static ACTNN_INLINE float low_half(float x) {
    return bit_cast<float>(bit_cast<uint32_t>(x) << 16);
  }

  static ACTNN_INLINE float reciprocal(float x) {
    ACTNN_APPROXIMATE("rcp", x, 1 / x);
    return x;
  }

  static ACTNN_INLINE float inverse_sqrt(float x) {
    ACTNN_APPROXIMATE("rsqrt", x, 1 / sqrtf(x));
    return x;
  }

  static ACTNN_INLINE float exp(float x) {
    x *= 1.44269504f;
    ACTNN_APPROXIMATE("ex2", x, exp2f(x));
    return x;
  }

  static ACTNN_INLINE float to_bfloat16(float x) {
    return bit_cast<float>(narrow(BFloat16{}, 0, x));
  }
  static ACTNN_INLINE float to_float16(float x) {
    return widen(Float16{}, narrow(Float16{}, x, x)).x;
  }

  static ACTNN_INLINE float at_least(float x, float low) { return max_or_nan(x, low); }

  static ACTNN_INLINE float clamp(float x, float low, float high) {
    return min_or_nan(max_or_nan(x, low), high);
  }
};

typedef Functions<DeviceBasics> DeviceFunctions;

// Over each `Lanes` neighbouring threads. The whole warp must call it.
template <int Lanes>
ACTNN_INLINE float sum_of_lanes(float x) {
  ACTNN_UNROLL
  for (int reach = 1; reach < Lanes; reach *= 2) x += __shfl_xor_sync(kWholeWarp, x, reach);
  return x;
}

struct DeviceAccess {
  template <class T>
  static ACTNN_INLINE float load(const T* in) {
    return load_one(in);
  }

  template <class T>
  static ACTNN_INLINE void store(T* out, float x) {
    store_one(out, x);
  }
};

}  // namespace
