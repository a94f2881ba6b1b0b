// The bodies of the kernels that are not generated. Each strides over its work, so any grid will
// do. codec/cuda/backend.py makes a kernel of each, so that they compile side by side.
#include "../grids.h"
#include "../positions.h"
#include "../scales.h"
#include "elements.cuh"

namespace fixed {

constexpr int kColumnWarps = 32;  // as in codec/cuda/backend.py

template <class Job>
Job job_of(void (*body)(const Job&));

template <class Body>
ACTNN_INLINE void for_each(int64_t count, Body body) {
  const int64_t threads = int64_t(gridDim.x) * blockDim.x;
  for (int64_t nth = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; nth < count; nth += threads)
    body(nth);
}

template <class Kernel>
ACTNN_INLINE void for_each_octet(const GridJob& job) {
  with_dtype(job.grids.dtype, [&](auto t) {
    for_each(job.octets,
             [&](int64_t nth) { Kernel::template run<decltype(t), DeviceAccess>(job, nth); });
  });
}

// The whole warp must call it.
template <class T>
ACTNN_INLINE float length_of(const T* row, int64_t width) {
  float squares = 0;
  for (int64_t first = threadIdx.x % kWarp * 8; first < width; first += kWarp * 8) {
    float x[8];
    load_eight(row, first, width, x);
    ACTNN_UNROLL
    for (int i = 0; i < 8; ++i) squares += first + i < width ? x[i] * x[i] : 0.0f;
  }
  return sqrtf(sum_of_lanes<kWarp>(squares));
}

// One thread for each byte of a mask.
ACTNN_INLINE void pack_mask(const PackMaskJob& job) {
  with_dtype(job.dtype, [&](auto t) {
    typedef decltype(t) T;
    for_each(ceil_div(job.count, 8), [&](int64_t byte) {
      float x[8];
      load_eight(static_cast<const T*>(job.values), byte * 8, job.count, x);
      uint32_t bits = 0;
      ACTNN_UNROLL
      for (int i = 0; i < 8; ++i) {
        bits |= uint32_t(is_between(x[i], job.low, job.high)) << i;
        x[i] = rectified(x[i], job.keep_negative_zero);
      }
      job.mask[byte] = uint8_t(bits & ((1u << least(8, job.count - byte * 8)) - 1));
      if (job.relu) store_eight(static_cast<T*>(job.relu), byte * 8, job.count, x);
    });
  });
}

ACTNN_INLINE void apply_mask(const ApplyMaskJob& job) {
  with_dtype(job.dtype, [&](auto t) {
    typedef decltype(t) T;
    for_each(ceil_div(job.count, 8), [&](int64_t byte) {
      const int64_t first = byte * 8;
      float x[8];
      load_eight(static_cast<const T*>(job.values), first, job.count, x);
      const uint32_t bits =
          mask_bits(job.mask, job.start + first, int(least(8, job.count - first)));
      ACTNN_UNROLL
      for (int i = 0; i < 8; ++i) x[i] = scaled(x[i], bits >> i & 1 ? job.on : job.off);
      store_eight(static_cast<T*>(job.out), first, job.count, x);
    });
  });
}

ACTNN_INLINE void pack_positions(const PositionsJob& job) {
  for_each(ceil_div(job.count, kGroup) * kLanes,
           [&](int64_t nth) { pack_positions_of(job, nth / kLanes, int(nth % kLanes)); });
}

ACTNN_INLINE void unpack_positions(const PositionsJob& job) {
  for_each(ceil_div(job.count, kGroup) * kLanes,
           [&](int64_t nth) { unpack_positions_of(job, nth / kLanes, int(nth % kLanes)); });
}

ACTNN_INLINE void encode(const GridJob& job) { for_each_octet<EncodeOctet>(job); }
ACTNN_INLINE void decode(const GridJob& job) { for_each_octet<DecodeOctet>(job); }
ACTNN_INLINE void rectify(const GridJob& job) { for_each_octet<RectifyOctet>(job); }

// A block for each 32 columns, whose warps share the rows out among them.
ACTNN_INLINE void scale_columns(const ColumnsJob& job) {
  __shared__ float2 partial[kColumnWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (int64_t first = int64_t(blockIdx.x) * kWarp; first < job.width;
       first += int64_t(gridDim.x) * kWarp) {
    const int64_t column = least(first + lane, job.width - 1);
    float sum = 0, squares = 0;
    with_dtype(job.dtype, [&](auto t) {
      for (int64_t row = warp; row < job.rows; row += kColumnWarps) {
        const auto* values = static_cast<const decltype(t)*>(job.values) + row * job.stride;
        const RowTerms terms = job.how == kByOwnLengths ? by_length(length_of(values, job.width))
                                                        : given_terms<DeviceAccess>(job, row);
        const float x = (load_one(values + column) - terms.centre) * terms.factor;
        sum += x, squares += x * x;
      }
    });
    partial[warp][lane] = {sum, squares};
    __syncthreads();
    if (warp == 0) {
      for (int other = 1; other < kColumnWarps; ++other)
        sum += partial[other][lane].x, squares += partial[other][lane].y;
      // Rows that stay as they are have fewer than 32 columns.
      const float floor =
          floor_of(job, sum_of_lanes<kWarp>(first + lane < job.width ? squares : 0.0f));
      if (first + lane < job.width) store_column(job, column, sum, squares, floor);
    }
    __syncthreads();  // the next round overwrites `partial`
  }
}

}  // namespace fixed
