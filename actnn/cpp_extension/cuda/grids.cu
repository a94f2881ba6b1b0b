// The general format: one thread for each octet.
#include "../grids.h"
#include "elements.cuh"
#include "launch.cuh"

namespace {

template <class Kernel, class T>
__global__ void __launch_bounds__(kThreads, 2) octets_kernel(const GridJob job) {
  for (int64_t nth = thread_index(); nth < job.octets; nth += thread_count())
    Kernel::template run<T, DeviceAccess>(job, nth);
}

template <class Kernel>
int run_octets(const actnn_launch* launch, GridJob job) {
  int status = prepare(job, Kernel::kWrites);
  if (status != ACTNN_OK) return status;
  with_dtype(job.grids.dtype, [&](auto t) {
    status = start(launch, octets_kernel<Kernel, decltype(t)>, job.octets, job);
  });
  return status;
}

}  // namespace

ACTNN_DEFINE_GRID_INTERFACE
