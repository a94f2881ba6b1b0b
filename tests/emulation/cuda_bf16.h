#pragma once

#include "cpu/conversions.h"

namespace {

struct __nv_bfloat162 {
  BFloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  __nv_bfloat162 pair;
  assign(pair.x, x), assign(pair.y, y);
  return pair;
}

}  // namespace
