// Conversions between float and the 16-bit types in plain C++, rounding to nearest even.
#pragma once

#include "../arithmetic.h"

namespace {

ACTNN_INLINE float to_float(float value) { return value; }
ACTNN_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

ACTNN_INLINE float to_float(Float16 value) {
  const uint32_t magnitude = value.bits & 0x7FFFu, sign = uint32_t(value.bits & 0x8000u) << 16;
  const uint32_t bits = magnitude < 0x0400u   ? bit_cast<uint32_t>(float(magnitude) * 0x1p-24f)
                        : magnitude < 0x7C00u ? (magnitude << 13) + (112u << 23)
                                              : (magnitude << 13) | 0x7F800000u;
  return bit_cast<float>(bits | sign);
}

ACTNN_INLINE void assign(float& out, float value) { out = value; }

ACTNN_INLINE void assign(BFloat16& out, float value) {
  const uint16_t nan = uint16_t(bit_cast<uint32_t>(value) >> 16 | 0x40u);
  out.bits = value != value ? nan : nearest_bfloat16(value);
}

ACTNN_INLINE void assign(Float16& out, float value) {
  const float size = fabsf(value);
  const uint32_t bits = bit_cast<uint32_t>(size);
  // Floats next to 0.5 lie 2^-24 apart, as subnormal halves do, so the addition rounds for us.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (bits - (112u << 23) + 0xFFFu + (bits >> 13 & 1)) >> 13;
  const uint32_t magnitude = size != size       ? 0x7E00u
                             : size >= 65520.0f ? 0x7C00u
                             : size < 0x1p-14f  ? subnormal
                                                : normal;
  out.bits = uint16_t(magnitude | (bit_cast<uint32_t>(value) >> 16 & 0x8000u));
}

struct HostAccess {
  template <class T>
  static ACTNN_INLINE float load(const T* in) {
    return to_float(*in);
  }

  template <class T>
  static ACTNN_INLINE void store(T* out, float x) {
    assign(*out, x);
  }
};

}  // namespace
