#include "group.cuh"

namespace {

struct UnpackJob {
  DeviceFormat format;
  const uint8_t* payload;
  int64_t start, stop;
  bool add;
  const uint8_t* mask;
  void* out;
};

// Each level is placed in the low bits of the float 2^23: a conversion would run at an eighth
// of the speed of the subtraction that this costs.
ACTNN_DEVICE void decode_quad(uint32_t codes, uint32_t fraction, Decoder d, float* x) {
  const uint32_t pairs[2] = {__byte_perm(fraction, codes, 0x5140),
                             __byte_perm(fraction, codes, 0x7362)};
  ACTNN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t lifted = __byte_perm(pairs[i / 2], 0x4B000000u, i % 2 ? 0x7632 : 0x7610);
    x[i] = (bit_cast<float>(lifted) - 0x1p23f) * d.unit + d.base;
  }
}

template <class T>
ACTNN_DEVICE void unpack(const UnpackJob& job) {
  const DeviceFormat& format = job.format;
  T* out = static_cast<T*>(job.out);
  const uint64_t seed = *reinterpret_cast<const uint64_t*>(job.payload + format.at.seed);
  const int64_t count = job.stop - job.start;
  for_each_group(ceil_div(count, kGroup), [&](int64_t nth, int lane, bool stores) {
    const int64_t group = int64_t(uint64_t(job.start) / kGroup) + nth;
    const Range range = {reinterpret_cast<const float*>(job.payload + format.at.offsets)[group],
                         reinterpret_cast<const uint16_t*>(job.payload + format.at.spans)[group]};
    const uint32_t* codes = reinterpret_cast<const uint32_t*>(job.payload);
    uint32_t quads[8];
    const Place place = format.place(group);
    with_bits(place.bits, [&](auto width) {
      load_lane<decltype(width)::value>(codes, place.row, lane, quads);
    });
    const uint32_t key = group_key(seed, group), dithered = format.dither ? ~0u : 0u;
    const Decoder decoder = decoder_of(range, place.bits, format.dither, key);
    Share x;
    ACTNN_UNROLL
    for (int q = 0; q < 8; ++q)
      decode_quad(quads[q], ~quad_noise(key, quad_index(lane, q)) & dithered, decoder,
                  x[q / 2] + q % 2 * 4);
    if (!ACTNN_USUALLY(decoder.boost == 1)) ACTNN_EACH(block, i) x[block][i] *= 1 / decoder.boost;
    if (format.rotate) hadamard(x, lane), flip_signs(x, seed, lane, 1.0f);
    if (!stores) return;

    format.inner.apply<false>(x, group * kGroup + lane * 8, format.count - 1);
    format.outer.apply<false>(x, group * kGroup + lane * 8, format.count - 1);
    const int64_t first = nth * kGroup + lane * 8;
    const bool wide = ACTNN_USUALLY((nth + 1) * kGroup <= count && is_aligned(out, 16));
    ACTNN_UNROLL
    for (int block = 0; block < 4; ++block) {
      const int64_t at = first + block * kBlock;
      if (!wide && at >= count) break;
      float (&y)[8] = x[block];
      if (job.add) {
        float earlier[8];
        wide ? load_wide(out + at, earlier) : load_narrow(out, at, count, earlier);
        ACTNN_UNROLL
        for (int i = 0; i < 8; ++i) y[i] += earlier[i];
      }
      if (job.mask) {
        const uint32_t bits = job.mask[uint64_t(job.start + at) / 8];
        ACTNN_UNROLL
        for (int i = 0; i < 8; ++i) y[i] = bits >> i & 1 ? y[i] : 0.0f;
      }
      ACTNN_UNROLL
      for (int i = 0; i < 8; ++i) y[i] = max_or_nan(min_or_nan(y[i], kLargest<T>), -kLargest<T>);
      wide ? store_wide(out + at, y) : store_narrow(out, at, count, y);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) unpack_kernel(const UnpackJob job) {
  unpack<T>(job);
}

}  // namespace

int actnn_unpack(const actnn_launch* launch, const actnn_format* format, const uint8_t* payload,
                 int64_t bytes, int64_t first, int64_t stop, int32_t add, const uint8_t* mask,
                 int64_t mask_bytes, void* out) {
  int status = check_payload(*format, payload, bytes, first, stop);
  if (status == ACTNN_OK && mask) status = check_mask(format->dtype, stop, 0, mask_bytes);
  if (status != ACTNN_OK) return status;
  with_dtype(format->dtype, [&](auto t) {
    status = start(launch, unpack_kernel<decltype(t)>, ceil_div(stop - first, kGroup) * kLanes,
                   UnpackJob{DeviceFormat(*format), payload, first, stop, add != 0, mask, out});
  });
  return status;
}
