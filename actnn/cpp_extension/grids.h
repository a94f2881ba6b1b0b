// The general format, for every native back end: any group size, 1 to 16 bits, grids from a table.
// Eight codes fill whole bytes, so the unit of work is such an octet. codec/grid_reference.py
// mirrors the arithmetic.
#pragma once

#include "arithmetic.h"

namespace {

ACTNN_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 13)) * kMixSecond;
  return x ^ (x >> 16);
}

ACTNN_INLINE uint32_t group_key(uint64_t seed, int64_t group) {
  const uint32_t low = mix(uint32_t(seed) + uint32_t(group));
  return mix(low + uint32_t(seed >> 32) + uint32_t(group >> 32) * kGolden);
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
    return (float(mix(key_ + uint32_t(element) % kGroup * kGolden) >> 16) + 0.5f) * 0x1p-16f;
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
  const Grids& grids_;
  int64_t groups_, group_, left_in_group_;
  uint64_t seed_;
  uint32_t key_, read_ = 0, written_ = 0;
  int read_bits_ = 0, read_bytes_ = 0, written_bits_ = 0, written_bytes_ = 0;
};

// Each kernel is a type with run<T, Access>(job, nth). Access loads and stores a T as a float.
struct EncodeOctet {
  template <class T, class Access>
  static ACTNN_INLINE void run(const GridJob& job, int64_t nth) {
    Octet at(job, nth);
    if (!at.bytes) return;
    for (; at.element < at.end; at.advance()) {
      const float x = Access::load(static_cast<const T*>(job.values) + (at.element - job.start));
      // Beyond 2^22, where adding kRounder no longer rounds, every code saturates anyway.
      const float level = (x - at.offset()) * at.factor();
      float rounded = (level + kRounder) - kRounder;
      if (job.grids.rounding != kNearest) {
        const float below = rounded - float(int(rounded > level));
        rounded = below + float(int(level - below >= 1.0f - at.noise()));
      }
      at.write(at.saturated(rounded + at.zero()));
    }
    at.fill_up();
  }
};

struct DecodeOctet {
  template <class T, class Access>
  static ACTNN_INLINE void run(const GridJob& job, int64_t nth) {
    for (Octet at(job, nth); at.element < least(at.end, job.stop); at.advance()) {
      float level = at.bytes ? float(at.read()) - at.zero() : bit_cast<float>(0x7FC00000u);
      if (job.grids.rounding == kDither) level += 0.5f - at.noise();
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
  template <class T, class Access>
  static ACTNN_INLINE void run(const GridJob& job, int64_t nth) {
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
