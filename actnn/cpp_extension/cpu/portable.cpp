// The steps of the kernels for any little-endian processor, as loops a compiler can vectorise.
#include "instantiation.h"

namespace {

struct Portable {
  template <class T>
  static auto to(T* out) {
    return [out](int i, float x) { assign(out[i], x); };
  }

  template <class T>
  static Floats read_vector(const T* in) {
    Floats x = {};
    for (int i = 0; i < kWidth; ++i) x[i] = to_float(in[i]);
    return x;
  }

  template <class T>
  static void write_vector(T* out, Floats x) {
    for (int i = 0; i < kWidth; ++i) assign(out[i], x[i]);
  }

  static void stream_vector(float* out, Floats x) { write_vector(out, x); }

  static void finish_streaming() {}

  static Floats masked(Floats x, const uint8_t* bits, int i, int) {
    for (int k = 0; k < kWidth; ++k) x[k] = bits[i / 8] >> (i % 8 + k) & 1 ? x[k] : 0.0f;
    return x;
  }

  template <class T, class Sink>
  static void copy(const T* values, Sink sink) {
    for (int i = 0; i < kGroup; ++i) sink(i, to_float(values[i]));
  }

  template <bool Packing, class Sink>
  static void rotate(const float* in, const float* signs, Sink sink) {
    for (int block = 0; block < kGroup; block += kBlock) {
      float rows[8][8];
      for (int row = 0; row < 8; ++row) {
        for (int i = 0; i < 8; ++i)
          rows[row][i] = in[block + row * 8 + i] * (Packing ? signs[row * 8 + i] : 1.0f);
        butterflies(rows[row]);
      }
      for (int i = 0; i < 8; ++i) {
        float column[8];
        for (int row = 0; row < 8; ++row) column[row] = rows[row][i];
        butterflies(column);
        for (int row = 0; row < 8; ++row)
          sink(block + row * 8 + i, column[row] * (Packing ? 1.0f : signs[row * 8 + i]));
      }
    }
  }

  static void extremes(const float* x, float& lowest, float& highest) {
    float low = x[0], high = x[0];
    bool any_nan = false;
    for (int i = 0; i < kGroup; ++i) {
      low = x[i] < low ? x[i] : low;
      high = x[i] > high ? x[i] : high;
      any_nan |= x[i] != x[i];
    }
    lowest = any_nan ? NAN : low, highest = high;
  }

  static void noise(uint32_t key, uint8_t* bytes) {
    uint32_t quads[kGroup / 4];
    for (int quad = 0; quad < kGroup / 4; ++quad) quads[quad] = quad_noise(key, quad);
    memcpy(bytes, quads, kGroup);
  }

  static void encode(const float* x, Encoder e, uint32_t key, int bits, uint32_t* out) {
    uint8_t codes[kGroup];
    noise(key, codes);
    for (int i = 0; i < kGroup; ++i) {
      const float level = (x[i] - e.offset) * e.gain + e.fine;
      codes[i] = uint8_t((bit_cast<uint32_t>(level + kRounder) + codes[i]) >> 8);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t quads[8];
      for (int q = 0; q < 8; ++q) memcpy(&quads[q], codes + 4 * quad_index(lane, q), 4);
      store_lane(quads, out, {0, bits}, lane);
    }
  }

  template <class Sink>
  static void decode(const uint32_t* in, int bits, Decoder d, bool dither, uint32_t key,
                     Sink sink) {
    uint8_t codes[kGroup], bytes[kGroup];
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t quads[8] = {};
      load_lane(in, {0, bits}, lane, quads);
      for (int q = 0; q < 8; ++q) memcpy(codes + 4 * quad_index(lane, q), &quads[q], 4);
    }
    dither ? noise(key, bytes) : void(memset(bytes, 255, kGroup));
    for (int i = 0; i < kGroup; ++i)
      sink(i, float(codes[i] * 256 + 255 - bytes[i]) * d.unit + d.base);
  }

  static void compare(const float* x, float low, float high, uint8_t* bits) {
    memset(bits, 0, kGroup / 8);
    for (int i = 0; i < kGroup; ++i) bits[i / 8] |= is_between(x[i], low, high) << i % 8;
  }

  template <class T>
  static void rectify(const float* x, bool keep_negative_zero, T* out) {
    for (int i = 0; i < kGroup; ++i) assign(out[i], rectified(x[i], keep_negative_zero));
  }

  template <class T>
  static void select(const float* x, const uint8_t* bits, float on, float off, T* out) {
    const float factors[2] = {off, on};
    for (int i = 0; i < kGroup; ++i)
      assign(out[i], scaled(x[i], factors[bits[i / 8] >> i % 8 & 1]));
  }
};

}  // namespace

const Kernels kPortableKernels = kernels_for<Portable>();
