// The tables of a matrix: a warp for each row, then a block for each 32 columns.
#include "../scales.h"
#include "elements.cuh"
#include "launch.cuh"

namespace {

constexpr int kWarps = kThreads / kWarp;

template <class T>
__global__ void __launch_bounds__(kThreads, 2) rows_kernel(const ScalesJob job) {
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = thread_index() / kWarp; row < job.rows; row += thread_count() / kWarp) {
    const T* values = static_cast<const T*>(job.values) + row * job.width;
    float squares = 0;
    for (int64_t first = lane * 8; first < job.width; first += kWarp * 8) {
      float x[8];
      load_eight(values, first, job.width, x);
      ACTNN_UNROLL
      for (int i = 0; i < 8; ++i) squares += first + i < job.width ? x[i] * x[i] : 0.0f;
    }
    ACTNN_UNROLL
    for (int reach = 1; reach < kWarp; reach *= 2)
      squares += __shfl_xor_sync(kWholeWarp, squares, reach);
    if (lane == 0) store_row(job, row, squares);
  }
}

// The warps of a block share the sampled rows out among them.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) columns_kernel(const ScalesJob job) {
  __shared__ float2 partial[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (int64_t first = int64_t(blockIdx.x) * kWarp; first < job.width;
       first += int64_t(gridDim.x) * kWarp) {
    const int64_t column = least(first + lane, job.width - 1);
    float sum = 0, squares = 0;
    for (int64_t row = warp * job.stride; row < job.rows; row += kWarps * job.stride) {
      const RowTerms terms = terms_of(job, row);
      const float value = load_one(static_cast<const T*>(job.values) + row * job.width + column);
      const float x = affine<true>(value, terms.centre, terms.factor);
      sum += x, squares += x * x;
    }
    partial[warp][lane] = {sum, squares};
    __syncthreads();
    if (warp == 0 && first + lane < job.width) {
      for (int other = 1; other < kWarps; ++other)
        sum += partial[other][lane].x, squares += partial[other][lane].y;
      store_column(job, column, sum, squares);
    }
    __syncthreads();  // the next round overwrites `partial`
  }
}

}  // namespace

int actnn_scale_matrix(const actnn_launch* launch, int32_t dtype, int64_t rows, int64_t width,
                       const void* values, const float* moments, uint16_t* row_table,
                       uint16_t* column_table) {
  ScalesJob job = {dtype, rows, width, values, moments, row_table, column_table};
  int status = prepare(job);
  if (status != ACTNN_OK) return status;
  with_dtype(dtype, [&](auto t) {
    if (row_table) status = start(launch, rows_kernel<decltype(t)>, rows * kWarp, job);
    if (column_table && status == ACTNN_OK)
      status = start(launch, columns_kernel<decltype(t)>, ceil_div(width, kWarp) * kThreads, job);
  });
  return status;
}
