// Checks of the C interface's arguments, and their conversion to template parameters.
#pragma once

#include <type_traits>

#include "arithmetic.h"

namespace {

constexpr int64_t kMostElements = int64_t(1) << 56;  // byte counts cannot overflow below this

inline bool is_count(int64_t count) { return count >= 0 && count <= kMostElements; }
inline bool is_extent(int64_t count) { return count > 0 && count <= kMostElements; }
inline bool is_width(int bits) { return bits >= 1 && bits <= 8; }
inline bool is_dtype(int dtype) { return dtype >= ACTNN_FLOAT32 && dtype <= ACTNN_FLOAT16; }

inline int check_payload(const actnn_format& format, const void* payload, int64_t bytes,
                         int64_t start, int64_t stop) {
  if (!is_count(format.count) || !is_dtype(format.dtype) || !is_width(format.bits) ||
      !is_aligned(payload, 8) || start < 0 || start > stop || start % kGroup != 0)
    return ACTNN_BAD_ARGUMENT;
  for (const actnn_axis& axis : format.axes)
    if (axis.table && !(is_extent(axis.channels) && is_extent(axis.inner)))
      return ACTNN_BAD_ARGUMENT;
  const bool fits = stop <= format.count && bytes == sections_of(format.count, format.bits).end;
  return fits ? ACTNN_OK : ACTNN_BAD_SIZE;
}

inline int check_mask(int dtype, int64_t count, int64_t start, int64_t bytes) {
  if (!is_dtype(dtype) || !is_count(count) || !is_count(start)) return ACTNN_BAD_ARGUMENT;
  return ceil_div(start + count, 8) <= bytes ? ACTNN_OK : ACTNN_BAD_SIZE;
}

inline int check_positions(const actnn_windows& windows, const void* codes, int64_t bytes) {
  if (!is_count(windows.count) || !is_extent(windows.inner) || !is_extent(windows.places) ||
      !is_width(windows.bits) || windows.size < 1 || windows.size > 1 << windows.bits ||
      !is_aligned(codes, 4))
    return ACTNN_BAD_ARGUMENT;
  return bytes == code_bytes(windows.count, windows.bits) ? ACTNN_OK : ACTNN_BAD_SIZE;
}

inline const char* argument_error_text(int status) {
  return status == ACTNN_BAD_SIZE ? "a buffer is truncated or has the wrong size"
                                  : "an argument is out of range or misaligned";
}

template <class Body>
inline void with_dtype(int dtype, Body body) {
  if (dtype == ACTNN_FLOAT32) body(float{});
  if (dtype == ACTNN_BFLOAT16) body(BFloat16{});
  if (dtype == ACTNN_FLOAT16) body(Float16{});
}

// Only the few steps that depend on the width are compiled eight times, not whole kernels.
template <int Low = 1, int High = 8, class Body>
ACTNN_INLINE void with_bits(int bits, Body body) {
  if constexpr (Low == High)
    body(std::integral_constant<int, Low>{});
  else if (bits <= (Low + High) / 2)
    with_bits<Low, (Low + High) / 2>(bits, body);
  else
    with_bits<(Low + High) / 2 + 1, High>(bits, body);
}

}  // namespace
