// Starting a kernel: on the tensor's device and the caller's stream, checked, never waited for.
#pragma once

#include <cuda_runtime.h>

#include "../arguments.h"

namespace {

constexpr int kThreads = 256, kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;
#ifndef ACTNN_MOST_BLOCKS
#define ACTNN_MOST_BLOCKS 65535  // kernels stride over the rest, so no size meets a grid limit
#endif

__device__ __forceinline__ int64_t thread_index() {
  return int64_t(blockIdx.x) * kThreads + threadIdx.x;
}

__device__ __forceinline__ int64_t thread_count() { return int64_t(gridDim.x) * kThreads; }

template <class Job>
int start(const actnn_launch* launch, void (*kernel)(Job), int64_t threads, Job job) {
  if (threads == 0) return ACTNN_OK;
  int previous = launch->device;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess && previous != launch->device) status = cudaSetDevice(launch->device);
  if (status != cudaSuccess) return status;
  void* arguments[] = {&job};
  const dim3 blocks(unsigned(least(ceil_div(threads, kThreads), ACTNN_MOST_BLOCKS)));
  status = cudaLaunchKernel(kernel, blocks, dim3(kThreads), arguments, 0,
                            static_cast<cudaStream_t>(launch->stream));
  const cudaError_t restored = previous == launch->device ? cudaSuccess : cudaSetDevice(previous);
  return status != cudaSuccess ? status : restored;
}

}  // namespace
