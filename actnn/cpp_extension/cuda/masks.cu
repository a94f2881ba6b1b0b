// One thread for each byte of a mask.
#include "../jobs.h"
#include "elements.cuh"
#include "launch.cuh"

namespace {

template <class T>
__global__ void __launch_bounds__(kThreads) pack_mask_kernel(const PackMaskJob job) {
  for (int64_t byte = thread_index(); byte * 8 < job.count; byte += thread_count()) {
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
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) apply_mask_kernel(const ApplyMaskJob job) {
  for (int64_t first = thread_index() * 8; first < job.count; first += thread_count() * 8) {
    float x[8];
    load_eight(static_cast<const T*>(job.values), first, job.count, x);
    const uint32_t bits = mask_bits(job.mask, job.start + first, int(least(8, job.count - first)));
    ACTNN_UNROLL
    for (int i = 0; i < 8; ++i) x[i] = scaled(x[i], bits >> i & 1 ? job.on : job.off);
    store_eight(static_cast<T*>(job.out), first, job.count, x);
  }
}

}  // namespace

int actnn_pack_mask(const actnn_launch* launch, int32_t dtype, int64_t count, const void* values,
                    float low, float high, void* relu, int32_t keep_negative_zero, uint8_t* mask,
                    int64_t bytes) {
  int status = check_mask(dtype, count, 0, bytes);
  if (status != ACTNN_OK) return status;
  with_dtype(dtype, [&](auto t) {
    status =
        start(launch, pack_mask_kernel<decltype(t)>, ceil_div(count, 8),
              PackMaskJob{dtype, count, values, low, high, relu, keep_negative_zero != 0, mask});
  });
  return status;
}

int actnn_apply_mask(const actnn_launch* launch, int32_t dtype, int64_t count, const void* values,
                     const uint8_t* mask, int64_t bytes, int64_t first, float on, float off,
                     void* out) {
  int status = check_mask(dtype, count, first, bytes);
  if (status != ACTNN_OK) return status;
  with_dtype(dtype, [&](auto t) {
    status = start(launch, apply_mask_kernel<decltype(t)>, ceil_div(count, 8),
                   ApplyMaskJob{dtype, count, values, mask, first, on, off, out});
  });
  return status;
}
