// Checks the emulation itself. It exits with 0 if a barrier orders threads and a missed one fails.
#include <cuda_runtime.h>

struct Job {
  int* out;
  bool all_arrive;
};

__global__ void reverse(Job job) {
  __shared__ int values[64];
  values[threadIdx.x] = threadIdx.x + 1;
  if (job.all_arrive || threadIdx.x < 40) __syncthreads();
  job.out[threadIdx.x] = values[63 - threadIdx.x];
}

int main() {
  int out[64];
  Job job = {out, true};
  void* arguments[] = {&job};
  if (cudaLaunchKernel(reverse, 1, 64, arguments, 0, nullptr) || out[0] != 64) return 1;
  job.all_arrive = false;
  return cudaLaunchKernel(reverse, 1, 64, arguments, 0, nullptr) == cudaErrorLaunchFailure ? 0 : 2;
}
