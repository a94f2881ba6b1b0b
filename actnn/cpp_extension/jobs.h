// The arguments of the kernels that are not generated. codec/native.py fills them in.
#pragma once

#ifdef __CUDACC_RTC__  // it has no standard headers
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#endif

enum { kFloat32, kBFloat16, kFloat16 };

// Bit i is 0 where values[i] <= low or values[i] >= high. `relu` is null, or receives the ReLU of
// the values and may be `values` itself.
struct PackMaskJob {
  int64_t count;
  const void* values;
  void* relu;
  uint8_t* mask;
  float low, high;
  int32_t dtype, keep_negative_zero;
};

// out[i] = values[i] * (bit start + i ? on : off), where a factor of 0 gives 0 whatever the value.
// `out` may be `values` itself.
struct ApplyMaskJob {
  int64_t count, start;
  const void* values;
  const uint8_t* mask;
  void* out;
  float on, off;
  int32_t dtype;
};

// Output i of a pooling may come from the input indices origins[i / inner % places] + offsets[k].
struct PositionsJob {
  int64_t count, inner, places;
  const int64_t* origins;
  const int64_t* offsets;  // ascending
  int64_t* indices;
  uint32_t* codes;
  int32_t size;  // of offsets, at most 2^bits
  int32_t bits;
};

// How the rows of a sample are brought to one size before its columns are measured.
enum { kAsTheyAre, kByOwnLengths, kByLengths, kByMoments };

// `table` gets the scales, whose low halves are the centres; `terms` the centres and inverse
// scales.
struct ColumnsJob {
  int64_t rows, width, stride, moment_stride;
  const void* values;
  const void* centres;  // null for 0
  const void* sizes;    // lengths, or inverse deviations
  float* table;
  float* terms;
  int32_t dtype, moment_dtype, how;
};

enum { kDither, kStochastic, kNearest };

// The general format. Element i has the grid g = i / group, of n in all. table[g] is its offset or
// its zero point; table[n + g] is its step when decoding, and the reciprocal when encoding.
struct Grids {
  int64_t count, group;
  int64_t row;  // elements after which the codes begin a new octet; it divides `count`
  const float* table;
  const int64_t* starts;  // null, or row r has starts[r + 1] - starts[r] bits
  const uint64_t* seed;
  int32_t dtype, bits, rounding, zero_point;
};

struct GridJob {
  Grids grids;
  uint8_t* codes;
  int64_t bytes;
  void* values;  // elements `start` to `stop`; to encode, both lie between octets
  int64_t start, stop;
  int64_t first_octet, octets, rows, groups;
};
