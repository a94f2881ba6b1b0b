// The C interface on the CPU: checks the arguments, picks the instruction set, shares out groups.
#include <memory>
#include <new>

#include "../buffers.h"
#include "../grids.h"
#include "../scales.h"
#include "../tables.h"
#include "conversions.h"
#include "kernels.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include <system_error>
#include <thread>
#include <vector>
#endif

namespace {

constexpr int64_t kGroupsWorthAThread = 128;

const Kernels& best_kernels() {
#ifdef ACTNN_WITH_AVX2
  static const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                               __builtin_cpu_supports("f16c");
  if (has_avx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

const Kernels& kernels(const actnn_launch* launch) {
  return launch->portable ? kPortableKernels : best_kernels();
}

// Calls body(first, end) on disjoint ranges that cover `units`, which read `count` elements in all.
template <class Body>
int share_units(const actnn_launch* launch, int64_t units, int64_t count, Body body) {
  const int64_t groups = ceil_div(count, kGroup);
  const auto run_share = [&](int64_t share, int64_t shares) {
    body(units * share / shares, units * (share + 1) / shares);
  };
  if (launch->threads < 2 || groups < 2 * kGroupsWorthAThread) {
    if (units) run_share(0, 1);
    return ACTNN_OK;
  }
#ifdef _OPENMP
  // Torch's own team, at its full size: OpenMP would stop and restart threads for a smaller one.
#pragma omp parallel num_threads(launch->threads)
  run_share(omp_get_thread_num(), omp_get_num_threads());
#else
  const int64_t shares = least(launch->threads, groups / kGroupsWorthAThread);
  std::vector<std::thread> helpers;
  for (int64_t share = 1; share < shares; ++share) {
    try {
      helpers.emplace_back(run_share, share, shares);
    } catch (const std::system_error&) {
      run_share(share, shares);
    }
  }
  run_share(0, shares);
  for (std::thread& helper : helpers) helper.join();
#endif
  return ACTNN_OK;
}

template <class Body>
int share_groups(const actnn_launch* launch, int64_t count, Body body) {
  return share_units(launch, ceil_div(count, kGroup), count, body);
}

template <class Job>
int run(const actnn_launch* launch, int64_t count, void (*kernel)(const Job&, int64_t, int64_t),
        const Job& job) {
  return share_groups(launch, count, [&](int64_t first, int64_t end) { kernel(job, first, end); });
}

template <class Body>
int for_each_lane(const actnn_launch* launch, const actnn_windows& windows, Body body) {
  return share_groups(launch, windows.count, [&](int64_t first, int64_t end) {
    with_bits(windows.bits, [&](auto width) {
      for (int64_t group = first; group < end; ++group)
        for (int lane = 0; lane < kLanes; ++lane) body(width, group, lane);
    });
  });
}

struct HostAccess {
  template <class T>
  static ACTNN_INLINE float load(const T* in) {
    return to_float(*in);
  }

  template <class T>
  static ACTNN_INLINE void store(T* out, float x) {
    assign(*out, x);
  }
};

template <class Kernel>
int run_octets(const actnn_launch* launch, GridJob given) {
  if (int status = prepare(given, Kernel::kWrites)) return status;
  constexpr int kOctets = kGroup / 8;
  return share_groups(launch, 8 * given.octets, [&](int64_t first, int64_t end) {
    const GridJob job = given;  // which no store of a byte can change
    with_dtype(job.grids.dtype, [&](auto t) {
      for (int64_t nth = first * kOctets, stop = least(end * kOctets, job.octets); nth < stop;
           ++nth)
        Kernel::template run<decltype(t), HostAccess>(job, nth);
    });
  });
}

template <class Job>
int with_scratch(int (*run)(const actnn_launch*, const actnn_layout&, const Job&),
                 const actnn_launch* launch, const actnn_layout& layout, Job job) {
  if (int status = check_layout(layout, job.buffer, job.bytes)) return status;
  const std::unique_ptr<float[]> scratch(new (std::nothrow) float[scratch_floats(layout)]);
  job.scratch = scratch.get();
  return run(launch, layout, job);
}

}  // namespace

ACTNN_DEFINE_GRID_INTERFACE

int actnn_abi_version(void) { return ACTNN_ABI_VERSION; }
const char* actnn_target(void) {
  return &best_kernels() == &kPortableKernels ? "portable" : "AVX2";
}
const char* actnn_error_text(int status) { return argument_error_text(status); }

int actnn_pack(const actnn_launch* launch, const actnn_format* format, const void* values,
               uint64_t seed, const uint64_t* salt, uint8_t* payload, int64_t bytes) {
  if (int status = check_payload(*format, payload, bytes, 0, format->count)) return status;
  if (format->count == 0) return ACTNN_OK;
  seed += salt ? *salt : 0;
  const Sections at = sections_of(format->count, format->bits);
  memset(payload + at.seed - 8, 0, 8);  // the padding after the last span
  memcpy(payload + at.seed, &seed, kSeedBytes);
  return run(launch, format->count, kernels(launch).pack, {*format, values, seed, payload});
}

int actnn_unpack(const actnn_launch* launch, const actnn_format* format, const uint8_t* payload,
                 int64_t bytes, int64_t start, int64_t stop, int32_t add, const uint8_t* mask,
                 int64_t mask_bytes, void* out) {
  if (int status = mask ? check_mask(format->dtype, stop, 0, mask_bytes) : ACTNN_OK) return status;
  if (int status = check_payload(*format, payload, bytes, start, stop)) return status;
  return run(launch, stop - start, kernels(launch).unpack,
             {*format, payload, start, stop, add != 0, mask, out});
}

int actnn_scale_matrix(const actnn_launch* launch, int32_t dtype, int64_t rows, int64_t width,
                       const void* values, const float* moments, uint16_t* row_table,
                       uint16_t* column_table) {
  ScalesJob job = {dtype, rows, width, values, moments, row_table, column_table};
  if (int status = prepare(job)) return status;
  const Kernels& chosen = kernels(launch);
  if (row_table)
    share_units(launch, rows, rows * width,
                [&](int64_t first, int64_t end) { chosen.scale_rows(job, first, end); });
  if (!column_table) return ACTNN_OK;
  return share_units(launch, ceil_div(width, kGroup), rows / job.stride * width,
                     [&](int64_t first, int64_t end) { chosen.scale_columns(job, first, end); });
}

int actnn_fill_tables(const actnn_launch*, const actnn_table* tables, int32_t count) {
  if (int status = check_tables(tables, count)) return status;
  for (int nth = 0; nth < count; ++nth) {
    const actnn_table table = tables[nth];
    with_dtype(table.dtype, [&](auto t) {
      for (int64_t channel = 0; channel < table.channels; ++channel)
        fill_channel<decltype(t), HostAccess>(table, channel);
    });
  }
  return ACTNN_OK;
}

int actnn_keep(const actnn_launch* launch, const actnn_layout* layout, const actnn_keep_job* job) {
  return with_scratch(keep, launch, *layout, *job);
}

int actnn_rebuild(const actnn_launch* launch, const actnn_layout* layout,
                  const actnn_rebuild_job* job) {
  return with_scratch(rebuild, launch, *layout, *job);
}

int actnn_pack_mask(const actnn_launch* launch, int32_t dtype, int64_t count, const void* values,
                    float low, float high, void* relu, int32_t keep_negative_zero, uint8_t* mask,
                    int64_t bytes) {
  if (int status = check_mask(dtype, count, 0, bytes)) return status;
  return run(launch, count, kernels(launch).pack_mask,
             {dtype, count, values, low, high, relu, keep_negative_zero != 0, mask});
}

int actnn_apply_mask(const actnn_launch* launch, int32_t dtype, int64_t count, const void* values,
                     const uint8_t* mask, int64_t bytes, int64_t start, float on, float off,
                     void* out) {
  if (int status = check_mask(dtype, count, start, bytes)) return status;
  return run(launch, count, kernels(launch).apply_mask,
             {dtype, count, values, mask, start, on, off, out});
}

int actnn_pack_positions(const actnn_launch* launch, const actnn_windows* windows,
                         const int64_t* indices, uint8_t* codes, int64_t bytes) {
  if (int status = check_positions(*windows, codes, bytes)) return status;
  return for_each_lane(launch, *windows, [&](auto width, int64_t group, int lane) {
    uint32_t quads[8];
    find_positions(*windows, indices, group * kGroup + lane * 8, quads);
    store_lane<width>(quads, reinterpret_cast<uint32_t*>(codes), group * width, lane);
  });
}

int actnn_unpack_positions(const actnn_launch* launch, const actnn_windows* windows,
                           const uint8_t* codes, int64_t bytes, int64_t* indices) {
  if (int status = check_positions(*windows, codes, bytes)) return status;
  return for_each_lane(launch, *windows, [&](auto width, int64_t group, int lane) {
    uint32_t quads[8];
    load_lane<width>(reinterpret_cast<const uint32_t*>(codes), group * width, lane, quads);
    restore_indices(*windows, quads, group * kGroup + lane * 8, indices);
  });
}
