// Packs and unpacks the groups of one tile.
#pragma once

#include "groups.h"
#include "kernels.h"

namespace {

// A group's range, hash and division are one long chain of dependent steps. They are worked out
// for a batch of groups at a time, where the chains overlap each other.
constexpr int kBatch = 8;

inline void fill_signs(uint64_t seed, float magnitude, float* signs) {
  for (int i = 0; i < kBlock; ++i)
    signs[i] = rotation_signs(seed, i / 32) >> i % 32 & 1 ? -magnitude : magnitude;
}

inline const float* multiply_group(const float* in, float factor, float* out) {
  for (int i = 0; i < kGroup; ++i) out[i] = in[i] * factor;
  return out;
}

// Where the parts of one payload lie.
struct Payload {
  uint32_t* words;
  float* offsets;
  uint16_t* spans;
  uint64_t* seed;
  const int64_t* starts;

  Payload(const Step& step, char* const* tensors) {
    char* bytes = tensors[step.slot] + step.at;
    const Sections at = sections_of(step.count, step.bits);
    words = reinterpret_cast<uint32_t*>(bytes);
    offsets = reinterpret_cast<float*>(bytes + at.offsets);
    spans = reinterpret_cast<uint16_t*>(bytes + at.spans);
    seed = reinterpret_cast<uint64_t*>(bytes + at.seed);
    starts = step.starts_slot < 0 ? nullptr : reinterpret_cast<int64_t*>(tensors[step.starts_slot]);
  }
};

// `between` is called before each group's arithmetic, during which memory would idle.
template <class Isa, class Between>
ACTNN_INLINE void pack_tile(const Step& step, const Payload to, const StepState& state,
                            const float* values, int64_t start, int64_t end, Between between) {
  alignas(32) float buffers[kBatch][kGroup];
  for (; start < end; start += kBatch * kGroup, values += kBatch * kGroup) {
    const int batch = int(least(kBatch, ceil_div(end - start, kGroup)));
    const int64_t first = start / kGroup;
    const float* x[kBatch];
    float low[kBatch], high[kBatch];
    for (int g = 0; g < batch; ++g) {
      between();
      x[g] = values + g * kGroup;
      if (const int64_t count = end - start - g * kGroup; count < kGroup) {
        for (int i = 0; i < kGroup; ++i) buffers[g][i] = x[g][least(i, count - 1)];
        x[g] = buffers[g];
      }
      if (step.rotate)
        Isa::template rotate<true>(x[g], state.signs, Isa::to(buffers[g])), x[g] = buffers[g];
      Isa::extremes(x[g], low[g], high[g]);
    }
    uint32_t keys[kBatch];
    Place places[kBatch];
    Encoder encoders[kBatch];
    for (int g = 0; g < batch; ++g) {
      const Range range = range_of(low[g], high[g]);
      to.offsets[first + g] = range.offset, to.spans[first + g] = range.span;
      keys[g] = group_key(state.seed, first + g);
      places[g] = place_of(to.starts, step.count, step.bits, first + g);
      encoders[g] = encoder_of(range, places[g].bits, keys[g]);
    }
    for (int g = 0; g < batch; ++g) {
      between();
      uint32_t* words = to.words + places[g].row * kLanes;
      const Encoder& e = encoders[g];
      if (e.gain == 0)
        memset(words, 0, places[g].bits * kGroup / 8);
      else
        Isa::encode(e.boost == 1 ? x[g] : multiply_group(x[g], e.boost, buffers[g]), e, keys[g],
                    places[g].bits, words);
    }
  }
}

template <class Isa, class Between>
ACTNN_INLINE void unpack_tile(const Step& step, const Payload from, const StepState& state,
                              float* out, int64_t start, int64_t end, Between between) {
  for (; start < end; start += kBatch * kGroup) {
    const int batch = int(least(kBatch, ceil_div(end - start, kGroup)));
    const int64_t first = start / kGroup;
    uint32_t keys[kBatch];
    Place places[kBatch];
    Decoder decoders[kBatch];
    for (int g = 0; g < batch; ++g) {
      keys[g] = group_key(state.seed, first + g);
      places[g] = place_of(from.starts, step.count, step.bits, first + g);
      const Range range = {from.offsets[first + g], from.spans[first + g]};
      decoders[g] = decoder_of(range, places[g].bits, step.dither, keys[g]);
    }
    for (int g = 0; g < batch; ++g, out += kGroup) {
      between();
      const Decoder& d = decoders[g];
      Isa::decode(from.words + places[g].row * kLanes, places[g].bits, d, step.dither, keys[g],
                  Isa::to(out));
      if (d.boost != 1) multiply_group(out, 1 / d.boost, out);
      if (step.rotate) Isa::template rotate<false>(out, state.signs, Isa::to(out));
    }
  }
}

}  // namespace
