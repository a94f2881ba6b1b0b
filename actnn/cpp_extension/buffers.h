// A value and its tables in one buffer: the kernels that fill it and read it, in their order.
// codec/format.py starts the same ones through torch's dispatcher.
#pragma once

#include "tables.h"

namespace {

inline int64_t columns_in_scratch(const actnn_layout& at) {
  return ceil_div(2 * at.channels, 4) * 4;  // aligned for 16-byte loads
}

inline int64_t scratch_floats(const actnn_layout& at) {
  return at.has_columns ? columns_in_scratch(at) + 2 * at.inner : 2 * at.channels;
}

inline int check_layout(const actnn_layout& at, const uint8_t* buffer, int64_t bytes) {
  const bool is_matrix = at.outer == ACTNN_LENGTHS || at.has_columns;
  if (at.outer < ACTNN_NO_AXIS || at.outer > ACTNN_INVERSE_SCALES || !is_count(at.channels) ||
      !is_extent(at.inner) || !is_count(at.affine_channels) || !is_aligned(buffer, 16) ||
      (is_matrix && (!at.outer || at.count / at.inner != at.channels)))
    return ACTNN_BAD_ARGUMENT;
  const bool fits = at.columns_at >= at.channels * (at.outer == ACTNN_LENGTHS ? 4 : 8) &&
                    at.affine_at >= at.columns_at + (at.has_columns ? 4 * at.inner : 0) &&
                    at.payload_at >= at.affine_at + 8 * at.affine_channels &&
                    at.payload_at <= bytes && at.bytes == bytes;
  return fits ? ACTNN_OK : ACTNN_BAD_SIZE;
}

// Gathers the tables that one launch is to fill.
struct Tables {
  actnn_table each[kMostTables];
  int count = 0;

  const float* add(actnn_table table) { return (each[count++] = table).table; }

  // From one that is stored: its shifts, then its factors.
  const float* widen(const uint8_t* stored, int dtype, int64_t channels, int how, float* table) {
    const uint8_t* factors = stored + channels * (dtype == ACTNN_FLOAT32 ? 4 : 2);
    return add({stored, factors, table, channels, dtype, how});
  }

  int fill(const actnn_launch* launch) const {
    return count ? actnn_fill_tables(launch, each, count) : ACTNN_OK;
  }
};

// The format, with tables in `scratch` where the stored ones will not do. `how` is for the factors.
inline actnn_format format_of(const actnn_layout& at, const uint8_t* buffer, float* scratch,
                              int how, Tables& tables) {
  actnn_format format = {at.count, at.dtype, at.bits, at.dither, at.rotate, {}, nullptr};
  if (at.outer) {
    const int dtype = at.outer == ACTNN_LENGTHS ? ACTNN_BFLOAT16 : ACTNN_FLOAT32;
    const float* table = dtype == ACTNN_FLOAT32 && how == ACTNN_COPY
                             ? reinterpret_cast<const float*>(buffer)
                             : tables.widen(buffer, dtype, at.channels, how, scratch);
    format.axes[0] = {table, at.channels, at.inner};
  }
  if (at.has_columns) {
    float* room = scratch ? scratch + columns_in_scratch(at) : nullptr;
    const float* table = tables.widen(buffer + at.columns_at, ACTNN_BFLOAT16, at.inner, how, room);
    format.axes[1] = {table, at.inner, 1};
  }
  return format;
}

inline int keep(const actnn_launch* launch, const actnn_layout& at, const actnn_keep_job& job) {
  float* outer = reinterpret_cast<float*>(job.buffer);
  const bool is_given = at.outer >= ACTNN_SCALES;
  Tables given, inverted;
  if (is_given) given.add({job.centres, job.scales, outer, at.channels, job.axis_dtype, at.outer});
  if (at.affine_channels)
    given.add({job.bias, job.weight, reinterpret_cast<float*>(job.buffer + at.affine_at),
               at.affine_channels, job.affine_dtype, ACTNN_COPY});
  if (int status = given.fill(launch)) return status;
  if (at.outer == ACTNN_LENGTHS || at.has_columns) {
    uint16_t* rows = is_given ? nullptr : reinterpret_cast<uint16_t*>(job.buffer);
    uint16_t* columns = reinterpret_cast<uint16_t*>(job.buffer + at.columns_at);
    if (int status = actnn_scale_matrix(launch, at.dtype, at.channels, at.inner, job.values,
                                        is_given ? outer : nullptr, rows,
                                        at.has_columns ? columns : nullptr))
      return status;
  }
  const actnn_format format = format_of(at, job.buffer, job.scratch, ACTNN_INVERT, inverted);
  if (int status = inverted.fill(launch)) return status;
  return actnn_pack(launch, &format, job.values, job.seed, job.salt, job.buffer + at.payload_at,
                    at.bytes - at.payload_at);
}

inline int rebuild(const actnn_launch* launch, const actnn_layout& at,
                   const actnn_rebuild_job& job) {
  if (job.affine && !at.affine_channels) return ACTNN_BAD_ARGUMENT;
  Tables widened;
  actnn_format format = format_of(at, job.buffer, job.scratch, ACTNN_COPY, widened);
  if (job.affine)
    format.axes[0] = {reinterpret_cast<const float*>(job.buffer + at.affine_at), at.affine_channels,
                      at.affine_inner};
  if (int status = widened.fill(launch)) return status;
  return actnn_unpack(launch, &format, job.buffer + at.payload_at, at.bytes - at.payload_at,
                      job.start, job.stop, job.add, job.mask, job.mask_bytes, job.out);
}

}  // namespace
