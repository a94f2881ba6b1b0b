// Pooling positions: one thread for each lane of a group.
#include "group.cuh"

namespace {

template <class Codes, class Indices>
struct PositionsJob {
  actnn_windows windows;
  Codes* codes;
  Indices* indices;
};

typedef PositionsJob<uint32_t, const int64_t> PackPositionsJob;
typedef PositionsJob<const uint32_t, int64_t> UnpackPositionsJob;

__global__ void __launch_bounds__(kThreads, 2) pack_positions_kernel(const PackPositionsJob job) {
  for_each_group(ceil_div(job.windows.count, kGroup), [&](int64_t group, int lane, bool stores) {
    if (!stores) return;
    uint32_t quads[8];
    find_positions(job.windows, job.indices, group * kGroup + lane * 8, quads);
    with_bits(job.windows.bits, [&](auto width) {
      store_lane<decltype(width)::value>(quads, job.codes, group * width.value, lane);
    });
  });
}

__global__ void __launch_bounds__(kThreads, 2)
    unpack_positions_kernel(const UnpackPositionsJob job) {
  for_each_group(ceil_div(job.windows.count, kGroup), [&](int64_t group, int lane, bool stores) {
    if (!stores) return;
    uint32_t quads[8];
    with_bits(job.windows.bits, [&](auto width) {
      load_lane<decltype(width)::value>(job.codes, group * width.value, lane, quads);
    });
    restore_indices(job.windows, quads, group * kGroup + lane * 8, job.indices);
  });
}

}  // namespace

int actnn_pack_positions(const actnn_launch* launch, const actnn_windows* windows,
                         const int64_t* indices, uint8_t* codes, int64_t bytes) {
  if (int status = check_positions(*windows, codes, bytes)) return status;
  return start(launch, pack_positions_kernel, ceil_div(windows->count, kGroup) * kLanes,
               PackPositionsJob{*windows, reinterpret_cast<uint32_t*>(codes), indices});
}

int actnn_unpack_positions(const actnn_launch* launch, const actnn_windows* windows,
                           const uint8_t* codes, int64_t bytes, int64_t* indices) {
  if (int status = check_positions(*windows, codes, bytes)) return status;
  return start(launch, unpack_positions_kernel, ceil_div(windows->count, kGroup) * kLanes,
               UnpackPositionsJob{*windows, reinterpret_cast<const uint32_t*>(codes), indices});
}
