// The interface of the CPU library. It names nothing of PyTorch, so one build serves every torch
// version. The caller checks all sizes. docs/format.md describes the bytes.
#pragma once

#include "../jobs.h"

#define ACTNN_ABI_VERSION 6
#ifdef _WIN32
#define ACTNN_API extern "C" __declspec(dllexport)
#else
#define ACTNN_API extern "C" __attribute__((visibility("default")))
#endif

struct Launch {
  int32_t threads;
  int32_t level;  // 0 for portable code, 1 for AVX2, 2 for AVX-512
};

// One step of a program; codec/programs/terms.py says what each does.
struct Step {
  int64_t at, channels, inner;
  int64_t run;    // of elements that share its value: 0 for all, or 1, or 8 and more
  int64_t until;  // the first element for which no later step needs it
  int64_t count;  // of the packed tensor
  int32_t op, dtype, slot, starts_slot, bits, dither, rotate;
  int32_t room;         // the register of its result
  int32_t operands[3];  // earlier steps, or -1
  float number;
};

// Its steps follow it in memory.
struct Program {
  int64_t first, stop, tile;
  int32_t steps, registers;
};

// The addresses of the tensors follow it in memory.
struct Call {
  uint64_t seed;
  const uint64_t* salt;  // null, or a number that is added to the seed
};

ACTNN_API int actnn_abi_version();
ACTNN_API int actnn_level();  // the most that this processor has

// These return 0, or 1 if they are out of memory.
ACTNN_API int actnn_run(const Launch*, const Program*, const Call*);
ACTNN_API int actnn_scale_columns(const Launch*, const ColumnsJob*);
ACTNN_API int actnn_pack_mask(const Launch*, const PackMaskJob*);
ACTNN_API int actnn_apply_mask(const Launch*, const ApplyMaskJob*);
ACTNN_API int actnn_pack_positions(const Launch*, const PositionsJob*);
ACTNN_API int actnn_unpack_positions(const Launch*, const PositionsJob*);
ACTNN_API int actnn_encode(const Launch*, const GridJob*);
ACTNN_API int actnn_decode(const Launch*, const GridJob*);
ACTNN_API int actnn_rectify(const Launch*, const GridJob*);
