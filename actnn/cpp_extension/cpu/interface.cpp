// The interface of the CPU library: picks the instruction set, and shares the work among threads.
#include <atomic>
#include <memory>
#include <new>

#include "../grids.h"
#include "../positions.h"
#include "conversions.h"
#include "kernels.h"

#ifdef __linux__
// Of the OpenMP runtime that torch has loaded. A wheel that brought a second one would have two
// teams of threads spin against each other.
extern "C" __attribute__((weak, visibility("default"))) void GOMP_parallel(void (*)(void*), void*,
                                                                           unsigned, unsigned);
extern "C" __attribute__((weak, visibility("default"))) int omp_get_thread_num();
extern "C" __attribute__((weak, visibility("default"))) int omp_get_num_threads();
#else
#include <system_error>
#include <thread>
#include <vector>
#endif

namespace {

constexpr int64_t kGroupsWorthAThread = 128;

const Kernels& kernels(const Launch* launch) {
#ifdef ACTNN_WITH_AVX
  if (launch->level) return launch->level == 1 ? kAvx2Kernels : kAvx512Kernels;
#endif
  return kPortableKernels;
}

// Calls body(first, end) on disjoint ranges that cover `units`, which read `count` elements in all.
template <class Body>
int share_units(const Launch* launch, int64_t units, int64_t count, Body body) {
  const int64_t groups = ceil_div(count, kGroup);
  const auto run_share = [&](int64_t share, int64_t shares) {
    body(units * share / shares, units * (share + 1) / shares);
  };
  if (launch->threads < 2 || groups < 2 * kGroupsWorthAThread) {
    if (units) run_share(0, 1);
    return 0;
  }
#ifdef __linux__
  if (!GOMP_parallel) return run_share(0, 1), 0;
  auto work = [&] { run_share(omp_get_thread_num(), omp_get_num_threads()); };
  // Torch's own team, at its full size: OpenMP would stop and restart threads for a smaller one.
  GOMP_parallel([](void* each) { (*static_cast<decltype(work)*>(each))(); }, &work, launch->threads,
                0);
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
  return 0;
}

template <class Body>
int share_groups(const Launch* launch, int64_t count, Body body) {
  return share_units(launch, ceil_div(count, kGroup), count, body);
}

template <class Job>
int run(const Launch* launch, int64_t count, void (*kernel)(const Job&, int64_t, int64_t),
        const Job job) {
  return share_groups(launch, count, [&](int64_t first, int64_t end) { kernel(job, first, end); });
}

template <class Body>
int for_each_lane(const Launch* launch, const PositionsJob& job, Body body) {
  return share_groups(launch, job.count, [&](int64_t first, int64_t end) {
    for (int64_t group = first; group < end; ++group)
      for (int lane = 0; lane < kLanes; ++lane) body(job, group, lane);
  });
}

template <class Kernel>
int run_octets(const Launch* launch, const GridJob& given) {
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

struct alignas(64) Line {
  float values[16];
};

}  // namespace

int actnn_abi_version() { return ACTNN_ABI_VERSION; }

int actnn_level() {
#ifdef ACTNN_WITH_AVX
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c"))
    return 1 + (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq"));
#endif
  return 0;
}

int actnn_run(const Launch* launch, const Program* program, const Call* call) {
  std::atomic<int> status{0};
  const int64_t lines = program->registers * (program->tile + kSpareFloats) / 16;
  const int64_t count = program->stop - program->first;
  share_units(launch, ceil_div(count, program->tile), count, [&](int64_t first, int64_t end) {
    const std::unique_ptr<StepState[]> states(new (std::nothrow) StepState[program->steps]);
    // Zeroed, because steps run over spare room, where a stray subnormal would slow them down.
    const std::unique_ptr<Line[]> registers(new (std::nothrow) Line[lines]());
    if (!states || !registers) return void(status = 1);
    float* room = reinterpret_cast<float*>(registers.get());
    kernels(launch).run({program, call, states.get(), room}, first, end);
  });
  return status;
}

int actnn_scale_columns(const Launch* launch, const ColumnsJob* job) {
  return kernels(launch).scale_columns(*job), 0;
}

int actnn_pack_mask(const Launch* launch, const PackMaskJob* job) {
  return run(launch, job->count, kernels(launch).pack_mask, *job);
}

int actnn_apply_mask(const Launch* launch, const ApplyMaskJob* job) {
  return run(launch, job->count, kernels(launch).apply_mask, *job);
}

int actnn_pack_positions(const Launch* launch, const PositionsJob* job) {
  return for_each_lane(launch, *job, pack_positions_of);
}

int actnn_unpack_positions(const Launch* launch, const PositionsJob* job) {
  return for_each_lane(launch, *job, unpack_positions_of);
}

int actnn_encode(const Launch* launch, const GridJob* job) {
  return run_octets<EncodeOctet>(launch, *job);
}
int actnn_decode(const Launch* launch, const GridJob* job) {
  return run_octets<DecodeOctet>(launch, *job);
}
int actnn_rectify(const Launch* launch, const GridJob* job) {
  return run_octets<RectifyOctet>(launch, *job);
}
