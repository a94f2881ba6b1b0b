// What the CPU interface needs from an instruction set: the kernels, on a range of groups.
#pragma once

#include "../actnn.h"
#include "../jobs.h"

struct PackJob {
  actnn_format format;
  const void* values;
  uint64_t seed;
  uint8_t* payload;
};

struct UnpackJob {
  actnn_format format;
  const uint8_t* payload;
  int64_t start, stop;
  bool add;
  const uint8_t* mask;
  void* out;
};

struct Kernels {
  void (*pack)(const PackJob&, int64_t first_group, int64_t end_group);
  void (*unpack)(const UnpackJob&, int64_t first_group, int64_t end_group);
  void (*pack_mask)(const PackMaskJob&, int64_t first_group, int64_t end_group);
  void (*apply_mask)(const ApplyMaskJob&, int64_t first_group, int64_t end_group);
  void (*scale_rows)(const ScalesJob&, int64_t first_row, int64_t end_row);
  void (*scale_columns)(const ScalesJob&, int64_t first_group, int64_t end_group);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
