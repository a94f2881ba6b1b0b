// Enough of CUDA to run the real .cu files on the host. The threads of a block are coroutines,
// which run until they finish or wait at a shuffle or a barrier. What CUDA leaves undefined there
// is an error of the launch.
#pragma once

#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __CUDACC_VER_MAJOR__ emulated
#define __CUDACC_VER_MINOR__ host

struct dim3 {
  unsigned x, y = 1, z = 1;
  dim3(unsigned x_ = 1) : x(x_) {}
};

// Aligned as on a GPU, so that UBSan reports an access that would fault there.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDevice = 101,
  cudaErrorLaunchFailure = 719,
};
typedef struct CUstream_st* cudaStream_t;

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 64 << 10;

struct Thread {
  enum State { kReady, kAtShuffle, kAtBarrier, kDone } state;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  unsigned mask, partner;
  int line;
  uint32_t offered, received;
};

class Block {
 public:
  bool run(unsigned count, const std::function<void()>& body) {
    body_ = &body;
    while (threads_.size() < count) threads_.push_back(std::make_unique<Thread>());
    for (unsigned i = 0; i < count; ++i) prepare(*threads_[i]);
    for (;;) {
      for (unsigned i = 0; i < count; ++i) {
        if (threads_[i]->state != Thread::kReady) continue;
        threadIdx = dim3(i);
        swapcontext(&scheduler_, &threads_[i]->context);
      }
      if (in_state(Thread::kDone, count) == count) return true;
      if (in_state(Thread::kAtShuffle, count) ? !exchange(count) : !release_barrier(count))
        return false;
    }
  }

  Thread& wait(Thread::State state, int line) {
    Thread& self = current();
    self.state = state, self.line = line;
    swapcontext(&self.context, &scheduler_);
    return self;
  }

  Thread& current() { return *threads_[threadIdx.x]; }

  static Block& running() {
    static thread_local Block block;
    return block;
  }

 private:
  void prepare(Thread& thread) {
    thread.state = Thread::kReady;
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack.get();
    thread.context.uc_stack.ss_size = kStackBytes;
    thread.context.uc_link = &scheduler_;
    void (*entry)() = [] {
      (*running().body_)();
      running().current().state = Thread::kDone;
    };
    makecontext(&thread.context, entry, 0);
  }

  unsigned in_state(Thread::State state, unsigned count) const {
    unsigned found = 0;
    for (unsigned i = 0; i < count; ++i) found += threads_[i]->state == state;
    return found;
  }

  // Every lane that a mask names must wait at the same shuffle, with the same mask.
  bool exchange(unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
      Thread& self = *threads_[i];
      if (self.state != Thread::kAtShuffle) continue;
      const unsigned first = i - i % kWarpSize;
      if (!(self.mask >> i % kWarpSize & 1) || !(self.mask >> self.partner & 1)) return false;
      for (unsigned lane = 0; lane < kWarpSize; ++lane) {
        if (!(self.mask >> lane & 1)) continue;
        if (first + lane >= count) return false;
        const Thread& other = *threads_[first + lane];
        if (other.state != self.state || other.line != self.line || other.mask != self.mask)
          return false;
      }
      self.received = threads_[first + self.partner]->offered;
    }
    for (unsigned i = 0; i < count; ++i)
      if (threads_[i]->state == Thread::kAtShuffle) threads_[i]->state = Thread::kReady;
    return true;
  }

  bool release_barrier(unsigned count) {
    if (in_state(Thread::kAtBarrier, count) != count) return false;
    for (unsigned i = 0; i < count; ++i) {
      if (threads_[i]->line != threads_[0]->line) return false;
      threads_[i]->state = Thread::kReady;
    }
    return true;
  }

  std::vector<std::unique_ptr<Thread>> threads_;
  ucontext_t scheduler_;
  const std::function<void()>* body_;
};

inline thread_local int device = 0;

}  // namespace emulation

inline float __shfl_xor_sync(unsigned mask, float value, int lanes, int line = __builtin_LINE()) {
  emulation::Thread& self = emulation::Block::running().current();
  self.mask = mask, self.partner = (threadIdx.x ^ lanes) % emulation::kWarpSize;
  memcpy(&self.offered, &value, 4);
  memcpy(&value, &emulation::Block::running().wait(self.kAtShuffle, line).received, 4);
  return value;
}

inline void __syncthreads(int line = __builtin_LINE()) {
  emulation::Block::running().wait(emulation::Thread::kAtBarrier, line);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

inline cudaError_t cudaGetDevice(int* device) { return *device = emulation::device, cudaSuccess; }

inline cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device > 1) return cudaErrorInvalidDevice;
  return emulation::device = device, cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure
             ? "only part of a warp or block reached a shuffle or barrier"
         : error == cudaErrorInvalidDevice ? "invalid device ordinal"
                                           : "invalid configuration argument";
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  if (grid.x == 0 || grid.x >= 1u << 31 || block.x == 0 || block.x > 1024)
    return cudaErrorInvalidConfiguration;
  gridDim = grid, blockDim = block;
  for (unsigned i = grid.x; i-- > 0;) {  // backwards, because no order of blocks is promised
    blockIdx = dim3(i);
    if (!emulation::Block::running().run(block.x, [&] { kernel(*(Argument*)arguments[0]); }))
      return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
