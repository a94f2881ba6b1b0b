// Moving eight neighbouring elements between memory and float registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "../arguments.h"

#define ACTNN_DEVICE __device__ __forceinline__

// experiments/cuda_instructions.py defines this as true, to count the usual path alone.
#ifndef ACTNN_USUALLY
#define ACTNN_USUALLY(condition) __builtin_expect(bool(condition), 1)
#endif

namespace {

// Unlike fminf and fmaxf these pass a NaN on, in one instruction from Ampere onwards.
ACTNN_DEVICE float min_or_nan(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

ACTNN_DEVICE float max_or_nan(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// The 16-bit types travel as pairs in a word.
ACTNN_DEVICE float2 widen(BFloat16, uint32_t pair) {
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000u)};
}

ACTNN_DEVICE float2 widen(Float16, uint32_t pair) {
  return __half22float2(
      __halves2half2(__ushort_as_half(uint16_t(pair)), __ushort_as_half(uint16_t(pair >> 16))));
}

ACTNN_DEVICE uint32_t narrow(BFloat16, float a, float b) {
  return bit_cast<uint32_t>(__floats2bfloat162_rn(a, b));
}

ACTNN_DEVICE uint32_t narrow(Float16, float a, float b) {
  return bit_cast<uint32_t>(__floats2half2_rn(a, b));
}

ACTNN_DEVICE float load_one(const float* in) { return *in; }
ACTNN_DEVICE void store_one(float* out, float x) { *out = x; }

template <class T>
ACTNN_DEVICE float load_one(const T* in) {
  return widen(T{}, in->bits).x;
}

template <class T>
ACTNN_DEVICE void store_one(T* out, float x) {
  out->bits = uint16_t(narrow(T{}, x, x));
}

ACTNN_DEVICE void load_wide(const float* in, float (&x)[8]) {
  const float4 a = reinterpret_cast<const float4*>(in)[0];
  const float4 b = reinterpret_cast<const float4*>(in)[1];
  x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

ACTNN_DEVICE void store_wide(float* out, const float (&x)[8]) {
  reinterpret_cast<float4*>(out)[0] = float4{x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(out)[1] = float4{x[4], x[5], x[6], x[7]};
}

template <class T>
ACTNN_DEVICE void load_wide(const T* in, float (&x)[8]) {
  const uint4 raw = *reinterpret_cast<const uint4*>(in);
  const uint32_t pairs[4] = {raw.x, raw.y, raw.z, raw.w};
  ACTNN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen(T{}, pairs[i]);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
}

template <class T>
ACTNN_DEVICE void store_wide(T* out, const float (&x)[8]) {
  *reinterpret_cast<uint4*>(out) = uint4{narrow(T{}, x[0], x[1]), narrow(T{}, x[2], x[3]),
                                         narrow(T{}, x[4], x[5]), narrow(T{}, x[6], x[7])};
}

// For ragged ends and unaligned views. Elements from `count` on repeat the last one.
template <class T>
ACTNN_DEVICE void load_narrow(const T* values, int64_t first, int64_t count, float (&x)[8]) {
  ACTNN_UNROLL
  for (int i = 0; i < 8; ++i) x[i] = load_one(values + least(first + i, count - 1));
}

template <class T>
ACTNN_DEVICE void store_narrow(T* out, int64_t first, int64_t count, const float (&x)[8]) {
  ACTNN_UNROLL
  for (int i = 0; i < 8; ++i)
    if (first + i < count) store_one(out + first + i, x[i]);
}

template <class T>
ACTNN_DEVICE void load_eight(const T* values, int64_t first, int64_t count, float (&x)[8]) {
  if (first + 8 <= count && is_aligned(values, 16))
    load_wide(values + first, x);
  else
    load_narrow(values, first, count, x);
}

template <class T>
ACTNN_DEVICE void store_eight(T* out, int64_t first, int64_t count, const float (&x)[8]) {
  if (first + 8 <= count && is_aligned(out, 16))
    store_wide(out + first, x);
  else
    store_narrow(out, first, count, x);
}

struct DeviceAccess {
  template <class T>
  static ACTNN_DEVICE float load(const T* in) {
    return load_one(in);
  }

  template <class T>
  static ACTNN_DEVICE void store(T* out, float x) {
    store_one(out, x);
  }
};

}  // namespace
