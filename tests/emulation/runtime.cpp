// Runs a CUDA kernel on the host. The threads of a block are coroutines, which run until they
// finish or wait at a shuffle or a barrier. What CUDA leaves undefined there fails the launch.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "device.h"

Extent threadIdx, blockIdx, blockDim, gridDim;
void* emulated_shared_memory;

namespace {

constexpr unsigned kWarpSize = 32, kMostThreads = 1024, kStackBytes = 64 << 10;
constexpr int kInvalidValue = 1, kMisaligned = 716, kLaunchFailed = 719;
enum State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  State state;
  void* place[5];
  bool has_started;
  unsigned mask, partner;
  int line;
  float offered, received;
} threads[kMostThreads];

void* scheduler[5];
void (*kernel)(const void*);
const void* job;
int status;

// Unlike swapcontext, these make no system call.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void pass(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

Thread& wait(State state, int line) {
  Thread& self = threads[threadIdx.x];
  self.state = state, self.line = line;
  pass(self.place, scheduler);
  return self;
}

void serve() {
  for (;;) kernel(job), wait(kDone, 0);
}

__attribute__((noipa)) void resume(unsigned index) {
  Thread& thread = threads[threadIdx.x = index];
  if (thread.has_started) return pass(scheduler, thread.place);
  static ucontext_t context;
  thread.has_started = true;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// A warp runs as far as it can before the next one starts, which is what shows a missing barrier.
bool run_warp(unsigned first) {
  for (Thread* warp = threads + first;;) {
    unsigned shuffling = 0;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if (warp[lane].state == kReady) resume(first + lane);
      shuffling += warp[lane].state == kAtShuffle;
    }
    if (!shuffling) return true;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      Thread& self = warp[lane];
      if (shuffling < kWarpSize || self.mask != ~0u || self.line != warp->line) return false;
      self.received = warp[self.partner].offered, self.state = kReady;
    }
  }
}

// No order of warps is promised, so it changes from one block to the next.
bool run_block() {
  const unsigned count = blockDim.x;
  for (unsigned i = 0; i < count; ++i) threads[i].state = kReady;
  for (;;) {
    for (unsigned first = 0; first < count; first += kWarpSize)
      if (!run_warp(blockIdx.x % 2 ? first : count - kWarpSize - first)) return false;
    for (unsigned i = 0; i < count; ++i)
      if (threads[i].state != threads->state || threads[i].line != threads->line) return false;
    if (threads->state == kDone) return true;
    for (unsigned i = 0; i < count; ++i) threads[i].state = kReady;
  }
}

}  // namespace

float __shfl_xor_sync(unsigned mask, float value, int lanes, int line) {
  Thread& self = threads[threadIdx.x];
  self.mask = mask, self.partner = (threadIdx.x ^ lanes) % kWarpSize, self.offered = value;
  return wait(kAtShuffle, line).received;
}

void __syncthreads(int line) { wait(kAtBarrier, line); }

uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

// What -fsanitize=alignment calls.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  status = kMisaligned;
  for (;;) wait(kDone, -1);
}

extern "C" int launch(void (*entry)(const void*), unsigned blocks, unsigned size, unsigned shared,
                      const void* argument) {
  if (!blocks || blocks >= 1u << 31 || !size || size % kWarpSize || size > kMostThreads ||
      shared > 48 << 10)
    return kInvalidValue;
  static float4 memory[(64 << 10) / sizeof(float4)];
  unsigned char* bytes = static_cast<unsigned char*>(emulated_shared_memory = memory);
  kernel = entry, job = argument, status = 0, gridDim.x = blocks, blockDim.x = size;
  // Backwards, because no order of blocks is promised.
  for (blockIdx.x = blocks; !status && blockIdx.x-- > 0;) {
    memset(memory, 0xFF, sizeof memory);  // NaNs, where a GPU has whatever was there
    if (!run_block() && !status) status = kLaunchFailed;
    for (unsigned at = shared; at < sizeof memory; at += 4)
      if (bytes[at] != 0xFF) status = kLaunchFailed;
  }
  if (status)  // their stacks are in the middle of the kernel
    for (Thread& thread : threads) thread.has_started = false;
  return status;
}
