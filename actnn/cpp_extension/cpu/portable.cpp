// The steps of the kernels for any little-endian processor, as loops a compiler can vectorise.
#include "instantiation.h"

namespace {

typedef float Quad __attribute__((vector_size(16)));
typedef int32_t QuadBits __attribute__((vector_size(16)));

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

  // Where a lane's quad lies in its group.
  static int place_of_quad(int lane, int quad) {
    return quad / 2 * kBlock + lane * 8 + quad % 2 * 4;
  }

  // Rotates the four quads from `first` on. Packing multiplies by the signs before, unpacking
  // after.
  template <bool Packing>
  static ACTNN_INLINE void rotate_half(const float* in, int lane, int first, Quad (&x)[4]) {
    Quad signs[4];
    ACTNN_UNROLL
    for (int q = 0; q < 4; ++q) {
      for (int i = 0; i < 4; ++i) signs[q][i] = is_flipped(4 * q + i) ? -1.0f : 1.0f;
      Quad v;
      memcpy(&v, in + place_of_quad(lane, first + q), sizeof v);
      if (Packing) v *= signs[q] / kRotated;
      v = v * Quad{1, -1, 1, -1} + Quad{v[1], v[0], v[3], v[2]};
      x[q] = v * Quad{1, 1, -1, -1} + Quad{v[2], v[3], v[0], v[1]};
    }
    butterflies<1, 4>(x);
    for (int q = 0; q < 4 && !Packing; ++q) x[q] *= signs[q];
  }

  // Gives the largest magnitude, and puts each lane's in `sizes`. As whole numbers they keep a NaN.
  static float rotate(const float* in, float* out, float* sizes) {
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    int32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      QuadBits each = {};
      for (int first = 0; first < 8; first += 4) {
        Quad x[4];
        rotate_half<true>(in, lane, first, x);
        for (int q = 0; q < 4; ++q) {
          memcpy(out + place_of_quad(lane, first + q), &x[q], sizeof(Quad));
          each = larger(each, QuadBits(x[q]) & 0x7FFFFFFF);
        }
      }
      const int32_t own = larger(larger(each[0], each[1]), larger(each[2], each[3]));
      sizes[lane] = bit_cast<float>(own), largest = larger(own, largest);
    }
    return bit_cast<float>(largest);
  }

  static void rotate_back(float* values) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int first = 0; first < 8; first += 4) {
        Quad x[4];
        rotate_half<false>(values, lane, first, x);
        for (int q = 0; q < 4; ++q)
          memcpy(values + place_of_quad(lane, first + q), &x[q], sizeof(Quad));
      }
    }
  }

  static void extremes(const float* x, float& lowest, float& highest) {
    Quad low = Quad{} + x[0], high = low, v;
    QuadBits is_nan = {};
    for (int i = 0; i < kGroup; i += 4) {
      memcpy(&v, x + i, sizeof v);
      low = v < low ? v : low, high = v > high ? v : high, is_nan |= v != v;
    }
    lowest = low[0], highest = high[0];
    for (int i = 0; i < 4; ++i) {
      lowest = is_nan[i] ? NAN : low[i] < lowest ? low[i] : lowest;
      highest = high[i] > highest ? high[i] : highest;
    }
  }

  template <bool Rotate>
  static void encode(const float* x, float offset, const Lanes& lanes, int bits, uint32_t* out) {
    const int shift = bits < 8 ? 8 : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t quads[8], lifted[32];
      uint8_t codes[32];
      ACTNN_UNROLL
      for (int q = 0; q < 8; ++q) {
        Quad v;
        memcpy(&v, x + place_of_quad(lane, q), sizeof v);
        v = (v - offset) * lanes.factors[lane] + lanes.addends[lane];
        memcpy(lifted + 4 * q, &v, sizeof v);
        quads[q] = ~quad_noise(lanes.keys[lane], q);
      }
      memcpy(codes, quads, sizeof codes);
      for (int i = 0; i < 32; ++i) codes[i] = uint16_t((lifted[i] >> shift) + codes[i]) >> 8;
      memcpy(quads, codes, sizeof codes);
      store_lane(quads, out + lane, bits);
    }
  }

  template <bool Rotate>
  static void decode(const uint32_t* in, int bits, const Lanes& lanes, bool dither, float* out) {
    uint8_t codes[kLanes][32], fractions[kLanes][32];
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t quads[8] = {};
      load_lane(in + lane, bits, quads);
      memcpy(codes[lane], quads, sizeof quads);
      for (int q = 0; q < 8; ++q)
        quads[q] = fractions_of<Rotate>(quad_noise(lanes.keys[lane], q), dither);
      memcpy(fractions[lane], quads, sizeof quads);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      float x[32];
      for (int i = 0; i < 32; ++i)
        x[i] = float(uint16_t(codes[lane][i] << 8 | fractions[lane][i])) * lanes.factors[lane] +
               lanes.addends[lane];
      for (int b = 0; b < 4; ++b) memcpy(out + b * kBlock + lane * 8, x + 8 * b, 8 * sizeof(float));
    }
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
