// Whole groups and their masks, written once over the steps that an instruction set `Isa` provides.
// Those hand their results to a sink, sink(index, values).
#pragma once

#include "vectors.h"

namespace {

template <class Isa, class T>
ACTNN_INLINE const float* widen_group(const T* values, int count, float* buffer) {
  T padded[kGroup];
  if (count < kGroup) {
    memset(padded, 0, sizeof padded);
    memcpy(padded, values, count * sizeof(T));
  } else if constexpr (sizeof(T) == sizeof(float)) {
    return values;
  }
  Isa::copy(count < kGroup ? padded : values, Isa::to(buffer));
  return buffer;
}

// A whole group's worth of mask bytes, copied to `spare` if the mask does not have them as such.
ACTNN_INLINE const uint8_t* group_bits(const uint8_t* mask, int64_t start, int count,
                                       uint8_t* spare) {
  if (count == kGroup && start % 8 == 0) return mask + start / 8;
  for (int i = 0; i < count; i += 8)
    spare[i / 8] = uint8_t(mask_bits(mask, start + i, int(least(8, count - i))));
  return spare;
}

// Calls `write` with room for a whole group, of which the first `count` elements reach `out`.
template <class T, class Write>
ACTNN_INLINE void write_group(T* out, int count, Write write) {
  T padded[kGroup];
  write(count < kGroup ? padded : out);
  if (count < kGroup) memcpy(out, padded, count * sizeof(T));
}

template <class Isa, class T>
void pack_mask_groups(const PackMaskJob& job, int64_t first, int64_t end) {
  alignas(32) float buffer[kGroup];
  for (int64_t group = first; group < end; ++group) {
    const int count = int(least(kGroup, job.count - group * kGroup));
    const T* values = static_cast<const T*>(job.values) + group * kGroup;
    const float* x = widen_group<Isa>(values, count, buffer);
    uint8_t bits[kGroup / 8];
    Isa::compare(x, job.low, job.high, bits);
    if (count % 8) bits[count / 8] &= (1 << count % 8) - 1;
    memcpy(job.mask + group * sizeof bits, bits, ceil_div(count, 8));
    if (job.relu)
      write_group(static_cast<T*>(job.relu) + group * kGroup, count,
                  [&](T* out) { Isa::rectify(x, job.keep_negative_zero, out); });
  }
}

template <class Isa, class T>
void apply_mask_groups(const ApplyMaskJob& job, int64_t first, int64_t end) {
  alignas(32) float buffer[kGroup];
  for (int64_t group = first; group < end; ++group) {
    const int count = int(least(kGroup, job.count - group * kGroup));
    const T* values = static_cast<const T*>(job.values) + group * kGroup;
    const float* x = widen_group<Isa>(values, count, buffer);
    uint8_t spare[kGroup / 8] = {};
    const uint8_t* bits = group_bits(job.mask, job.start + group * kGroup, count, spare);
    write_group(static_cast<T*>(job.out) + group * kGroup, count,
                [&](T* out) { Isa::select(x, bits, job.on, job.off, out); });
  }
}

}  // namespace
