// The general format, for every native back end: any group size, 1 to 16 bits, grids from a table.
// Eight codes fill whole bytes, so the unit of work is such an octet. codec/grid_reference.py
// mirrors the arithmetic.
#pragma once

#include "arguments.h"

namespace {

inline int64_t octet_of(const actnn_grids& grids, int64_t element) {
  return element / grids.row * ceil_div(grids.row, 8) + element % grids.row / 8;
}

// What a kernel needs, but for how to read and write its element type.
struct GridJob {
  actnn_grids grids;
  uint8_t* codes;
  int64_t bytes;
  void* values;  // elements `start` to `stop`
  int64_t start, stop;
  int64_t first_octet, octets, rows, groups;  // worked out once, by `prepare`
};

inline int prepare(GridJob& job, bool whole_octets) {
  const actnn_grids& grids = job.grids;
  if (!is_count(grids.count) || !is_extent(grids.group) || !is_extent(grids.row) ||
      grids.count % grids.row != 0 || !is_dtype(grids.dtype) || grids.bits < 1 || grids.bits > 16 ||
      job.start < 0 || job.start > job.stop)
    return ACTNN_BAD_ARGUMENT;
  if (whole_octets && (job.start % grids.row % 8 != 0 || job.stop % grids.row % 8 != 0))
    return ACTNN_BAD_ARGUMENT;
  job.first_octet = octet_of(grids, job.start);
  job.octets = job.stop > job.start ? octet_of(grids, job.stop - 1) + 1 - job.first_octet : 0;
  job.rows = grids.count / grids.row, job.groups = ceil_div(grids.count, grids.group);
  const int64_t needed = octet_of(grids, grids.count) * (grids.starts ? 1 : grids.bits);
  return job.stop <= grids.count && job.bytes >= needed ? ACTNN_OK : ACTNN_BAD_SIZE;
}

// The elements of one octet in turn, each with its grid and its noise.
class Octet {
 public:
  int64_t element, end;
  int bits;
  uint8_t* bytes;  // null if `starts` puts them outside the codes

  ACTNN_INLINE Octet(const GridJob& job, int64_t nth) : grids_(job.grids) {
    const int64_t in_a_row = ceil_div(grids_.row, 8), octet = job.first_octet + nth;
    const int64_t row = job.rows == 1 ? 0 : octet / in_a_row, within = octet - row * in_a_row;
    element = row * grids_.row + within * 8;
    end = least(element + 8, (row + 1) * grids_.row);
    const int64_t most = job.rows * 16;
    const int64_t before = grids_.starts ? clamped(grids_.starts[row], 0, most) : row * grids_.bits;
    bits = grids_.starts ? int(clamped(clamped(grids_.starts[row + 1], 0, most) - before, 1, 16))
                         : grids_.bits;
    const int64_t at = before * in_a_row + within * bits;
    bytes = at + bits <= job.bytes ? job.codes + at : nullptr;
    groups_ = job.groups;
    group_ = element / grids_.group;
    left_in_group_ = (group_ + 1) * grids_.group - element;
    seed_ = *grids_.seed;
    key_ = group_key(seed_, element / kGroup);
  }

  ACTNN_INLINE float offset() const { return grids_.zero_point ? 0.0f : grids_.table[group_]; }
  ACTNN_INLINE float zero() const { return grids_.zero_point ? grids_.table[group_] : 0.0f; }
  ACTNN_INLINE float factor() const { return grids_.table[groups_ + group_]; }

  ACTNN_INLINE float noise() const {
    return (float(quad_noise(key_, uint32_t(element) % kGroup) >> 16) + 0.5f) * 0x1p-16f;
  }

  // A NaN becomes 0.
  ACTNN_INLINE uint32_t saturated(float code) const {
    const float top = float((1 << bits) - 1);
    const float positive = code > 0 ? code : 0.0f;
    return uint32_t(int32_t(positive < top ? positive : top));
  }

  ACTNN_INLINE void advance() {
    if (--left_in_group_ == 0) ++group_, left_in_group_ = grids_.group;
    if (uint32_t(++element) % kGroup == 0) key_ = group_key(seed_, element / kGroup);
  }

  // Codes form a little-endian bit stream. Writing trails reading, so both may use one octet.
  ACTNN_INLINE uint32_t read() {
    for (; read_bits_ < bits; read_bits_ += 8)
      read_ |= uint32_t(bytes[read_bytes_++]) << read_bits_;
    const uint32_t code = read_ & ((1u << bits) - 1);
    read_ >>= bits, read_bits_ -= bits;
    return code;
  }

  ACTNN_INLINE void write(uint32_t code) {
    written_ |= code << written_bits_;
    for (written_bits_ += bits; written_bits_ >= 8; written_bits_ -= 8, written_ >>= 8)
      bytes[written_bytes_++] = uint8_t(written_);
  }

  ACTNN_INLINE void fill_up() {
    while (written_bytes_ < bits) write(0);
  }

 private:
  const actnn_grids& grids_;
  int64_t groups_, group_, left_in_group_;
  uint64_t seed_;
  uint32_t key_, read_ = 0, written_ = 0;
  int read_bits_ = 0, read_bytes_ = 0, written_bits_ = 0, written_bytes_ = 0;
};

// Each kernel is a type with run<T, Access>(job, nth). Access loads and stores a T as a float.
struct EncodeOctet {
  static constexpr bool kWrites = true;

  template <class T, class Access>
  static ACTNN_KERNEL_STEP void run(const GridJob& job, int64_t nth) {
    Octet at(job, nth);
    if (!at.bytes) return;
    for (; at.element < at.end; at.advance()) {
      const float x = Access::load(static_cast<const T*>(job.values) + (at.element - job.start));
      // Beyond 2^22, where adding kRounder no longer rounds, every code saturates anyway.
      const float level = (x - at.offset()) * at.factor();
      float rounded = (level + kRounder) - kRounder;
      if (job.grids.rounding != ACTNN_NEAREST) {
        const float below = rounded - float(int(rounded > level));
        rounded = below + float(int(level - below >= 1.0f - at.noise()));
      }
      at.write(at.saturated(rounded + at.zero()));
    }
    at.fill_up();
  }
};

struct DecodeOctet {
  static constexpr bool kWrites = false;

  template <class T, class Access>
  static ACTNN_KERNEL_STEP void run(const GridJob& job, int64_t nth) {
    for (Octet at(job, nth); at.element < least(at.end, job.stop); at.advance()) {
      float level = at.bytes ? float(at.read()) - at.zero() : NAN;
      if (job.grids.rounding == ACTNN_DITHER) level += 0.5f - at.noise();
      const float x = level * at.factor() + at.offset();
      if (at.element >= job.start)
        Access::store(static_cast<T*>(job.values) + (at.element - job.start),
                      x > kLargest<T>    ? kLargest<T>
                      : x < -kLargest<T> ? -kLargest<T>
                                         : x);
    }
  }
};

struct RectifyOctet {
  static constexpr bool kWrites = true;

  template <class T, class Access>
  static ACTNN_KERNEL_STEP void run(const GridJob& job, int64_t nth) {
    Octet at(job, nth);
    if (!at.bytes) return;
    for (; at.element < at.end; at.advance()) {
      const uint32_t code = at.read(), zero = at.saturated(at.zero());
      at.write(code > zero ? code : zero);
    }
    at.fill_up();
  }
};

}  // namespace

// The C interface, given a function template `run_octets<Kernel>(launch, job)`.
#define ACTNN_DEFINE_GRID_INTERFACE                                                            \
  int actnn_encode(const actnn_launch* launch, const actnn_grids* grids, uint8_t* codes,       \
                   int64_t bytes, const void* values, int64_t start, int64_t stop) {           \
    return run_octets<EncodeOctet>(                                                            \
        launch, {*grids, codes, bytes, const_cast<void*>(values), start, stop});               \
  }                                                                                            \
  int actnn_decode(const actnn_launch* launch, const actnn_grids* grids, const uint8_t* codes, \
                   int64_t bytes, void* out, int64_t start, int64_t stop) {                    \
    return run_octets<DecodeOctet>(                                                            \
        launch, {*grids, const_cast<uint8_t*>(codes), bytes, out, start, stop});               \
  }                                                                                            \
  int actnn_rectify(const actnn_launch* launch, const actnn_grids* grids, uint8_t* codes,      \
                    int64_t bytes) {                                                           \
    return run_octets<RectifyOctet>(launch, {*grids, codes, bytes, nullptr, 0, grids->count}); \
  }
