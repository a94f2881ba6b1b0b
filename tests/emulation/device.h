// Enough of CUDA to compile the real kernels for the host. runtime.cpp runs them.
#pragma once

#include <stdint.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define ACTNN_INLINE inline
#define ACTNN_UNROLL
#define ACTNN_SHARED(name) float4* name = static_cast<float4*>(emulated_shared_memory)

#include "cpu/conversions.h"

struct Extent {
  unsigned x;
};

// Aligned as on a GPU, so that an access which would fault there is reported.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern Extent threadIdx, blockIdx, blockDim, gridDim;
extern void* emulated_shared_memory;

float __shfl_xor_sync(unsigned mask, float value, int lanes, int line = __builtin_LINE());
void __syncthreads(int line = __builtin_LINE());
uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector);

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

namespace {

inline float2 widen(Float16, uint32_t pair) {
  return {to_float(Float16{uint16_t(pair)}), to_float(Float16{uint16_t(pair >> 16)})};
}

inline uint32_t narrow(Float16, float a, float b) {
  Float16 low, high;
  assign(low, a), assign(high, b);
  return low.bits | uint32_t(high.bits) << 16;
}

template <class Job>
void call(void (*kernel)(Job), const void* job) {
  Job copy;
  memcpy(&copy, job, sizeof copy);
  kernel(copy);
}

}  // namespace
