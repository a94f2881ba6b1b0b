// What the CPU interface needs from an instruction set: the kernels, on a range of their work.
#pragma once

#include "actnn.h"

// What an interpreter keeps for each step.
struct StepState {
  const float* values;
  uint64_t seed;
};

// A register has spare room at its end, because steps work on whole vectors.
constexpr int kSpareFloats = 16;

struct ProgramJob {
  const Program* program;
  const Call* call;
  StepState* states;
  float* registers;
};

struct Kernels {
  void (*run)(const ProgramJob&, int64_t first_part, int64_t end_part);
  void (*pack_mask)(const PackMaskJob&, int64_t first_group, int64_t end_group);
  void (*apply_mask)(const ApplyMaskJob&, int64_t first_group, int64_t end_group);
  void (*scale_columns)(const ColumnsJob&);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
