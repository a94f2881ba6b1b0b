#pragma once

#include "cpu/conversions.h"
#include "cuda_runtime.h"

namespace {

struct __half2 {
  Float16 x, y;
};

inline Float16 __ushort_as_half(uint16_t bits) { return {bits}; }
inline __half2 __halves2half2(Float16 x, Float16 y) { return {x, y}; }
inline float2 __half22float2(__half2 pair) { return {to_float(pair.x), to_float(pair.y)}; }

inline __half2 __floats2half2_rn(float x, float y) {
  __half2 pair;
  assign(pair.x, x), assign(pair.y, y);
  return pair;
}

}  // namespace
