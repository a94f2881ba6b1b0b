// Where a thread of a generated kernel works, and how it reads and writes tensors there.
//
// A thread block has a tile of whole groups. A team of eight lanes holds a group, as 4 blocks of 8
// elements each, so that a lane's codes fill whole words at every width. `b` counts those blocks.
#pragma once

#include "elements.cuh"

#define ACTNN_EACH(i, count) \
  ACTNN_UNROLL               \
  for (int i = 0; i < count; ++i)

namespace {

typedef float Eight[8];
typedef float Share[4][8];
typedef float Runs[4][2];  // of each block: the value at its start, and in the run that follows

ACTNN_INLINE float number_in(int64_t constant) { return bit_cast<float>(uint32_t(constant)); }

// With `Wide`, all tensors are aligned to 16 bytes and end with a whole octet. Threads beyond the
// end run too, because every lane must reach every shuffle and barrier, but they touch no tensor.
template <class IndexType, bool Wide>
struct Tile {
  typedef IndexType Index;
  static constexpr bool kWide = Wide;

  Index origin, stop, size;
  Index start, end;
  Index first;  // the element x[0][0] of this thread
  int lane;

  // The constants are the first element, the end, and the size of a tile.
  ACTNN_INLINE explicit Tile(const int64_t* k)
      : origin(k[0]), stop(k[1]), size(k[2]), lane(threadIdx.x % kLanes) {
    move_to(origin + Index(blockIdx.x) * size);
  }

  ACTNN_INLINE void move_to(Index element) {
    start = element, end = start + size < stop ? start + size : stop;
    first = start + threadIdx.x / kLanes * kGroup + lane * 8;
  }

  ACTNN_INLINE bool is_left() const { return start < stop; }
  ACTNN_INLINE void advance() { move_to(start + Index(gridDim.x) * size); }
  ACTNN_INLINE Index index(int b) const { return first + b * kBlock; }
  ACTNN_INLINE bool has(int b, int i = 0) const { return index(b) + (Wide ? 0 : i) < end; }

  template <class T>
  ACTNN_INLINE void load(const char* tensor, int b, Eight& x) const {
    const T* values = reinterpret_cast<const T*>(tensor);
    // Beyond the end it reads again what the tile begins with, so that no load waits for a branch.
    if constexpr (Wide)
      load_wide(values + (has(b) ? index(b) : start), x);
    else
      load_narrow(values, index(b), end, x);
  }

  // With `Finite`, whatever lies beyond the end of the type becomes its largest number.
  template <class T, bool Finite>
  ACTNN_INLINE void store(char* tensor, int b, const Eight& given) const {
    T* out = reinterpret_cast<T*>(tensor);
    constexpr bool kSaturates = Finite && Wide && kConversionSaturates && sizeof(T) == 2;
    Eight x;
    ACTNN_EACH(i, 8)
    x[i] =
        Finite && !kSaturates ? DeviceBasics::clamp(given[i], -kLargest<T>, kLargest<T>) : given[i];
    if constexpr (!Wide)
      store_narrow(out, int64_t(index(b) - origin), int64_t(end - origin), x);
    else if (has(b))
      store_wide<kSaturates>(out + (first - origin) + b * kBlock, x);
  }

  ACTNN_INLINE void mask(const char* bits, int b, const Eight& x, Eight& out) const {
    const uint32_t byte = uint8_t(bits[(has(b) ? index(b) : start) / 8]);
    ACTNN_EACH(i, 8) out[i] = byte >> i & 1 ? x[i] : 0.0f;
  }
};

ACTNN_INLINE uint32_t high_product(uint32_t a, uint32_t b) { return __umulhi(a, b); }
ACTNN_INLINE uint64_t high_product(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

// A GPU has no divider, so divide by a multiplication that is at most one short.
template <class Index>
ACTNN_INLINE Index divided(Index number, Index by, Index reciprocal, Index& remainder) {
  const Index quotient = high_product(number, reciprocal);
  remainder = number - quotient * by;
  const bool short_by_one = remainder >= by;
  remainder -= short_by_one ? by : 0;
  return quotient + short_by_one;
}

// How elements fall into channels: in runs of whole groups, of whole octets, or of at least eight;
// or one each, in rows of whole groups or of whole octets; or in any other way.
enum Kind { kGroupRuns, kOctetRuns, kSplitRuns, kGroupColumns, kOctetColumns, kAnyhow };

// Element i belongs to channel i / inner % channels.
template <class Tile, Kind K>
struct Axis {
  typedef typename Tile::Index Index;
  static constexpr Kind kKind = K;
  static constexpr bool kColumns = K == kGroupColumns || K == kOctetColumns;

  Index inner, channels, channel[4], within[4];

  // The constants are `inner` and `channels`, each with its reciprocal, and the step of a block.
  ACTNN_INLINE Axis(const Tile& at, const int64_t* k) : inner(kColumns ? 1 : k[0]), channels(k[2]) {
    within[0] = 0;
    const Index run = kColumns ? at.first : divided<Index>(at.first, inner, k[1], within[0]);
    divided<Index>(run, channels, k[3], channel[0]);
    ACTNN_EACH(b, 3) {
      within[b + 1] = within[b] + (kColumns ? 0 : K == kGroupRuns ? kBlock : Index(k[4]));
      channel[b + 1] = channel[b] + (K == kGroupRuns      ? 0
                                     : K == kGroupColumns ? kBlock
                                                          : Index(k[5]));
      if constexpr (K != kGroupRuns && K != kGroupColumns) {
        if (!kColumns && within[b + 1] >= inner) within[b + 1] -= inner, ++channel[b + 1];
        if (channel[b + 1] >= channels) channel[b + 1] -= channels;
      }
    }
  }

  ACTNN_INLINE Index after(Index one) const { return one + 1 == channels ? 0 : one + 1; }

  // How many elements of a block lie in the run that it starts in.
  ACTNN_INLINE int cut(int b) const {
    return K == kSplitRuns && inner - within[b] < 8 ? int(inner - within[b]) : 8;
  }

  ACTNN_INLINE float pick(const Runs& values, int b, int i) const {
    return i < cut(b) ? values[b][0] : values[b][1];
  }

  // Calls body(i, channel, within) for each element of a block.
  template <class Body>
  ACTNN_INLINE void walk(int b, Body body) const {
    Index here = channel[b], place = within[b];
    ACTNN_EACH(i, 8) {
      body(i, here, place);
      if (kColumns || ++place == inner) place = 0, here = kColumns ? here + 1 : after(here);
    }
  }

  template <class T>
  ACTNN_INLINE void load(const char* tensor, int b, float (&x)[2]) const {
    const T* values = reinterpret_cast<const T*>(tensor);
    x[0] = load_one(values + channel[b]);
    x[1] = K == kSplitRuns ? load_one(values + after(channel[b])) : x[0];
  }

  template <class T>
  ACTNN_INLINE void load(const char* tensor, int b, Eight& x) const {
    const T* values = reinterpret_cast<const T*>(tensor);
    if constexpr (K == kGroupColumns)
      load_wide(values + channel[0] + b * kBlock, x);
    else if constexpr (K == kOctetColumns)
      load_wide(values + channel[b], x);
    else
      walk(b, [&](int i, Index here, Index) { x[i] = load_one(values + here); });
  }

  // For an `inner` of 1, and at least eight channels.
  ACTNN_INLINE void position(int b, Eight& x) const {
    const float first = float(channel[b]), count = float(channels);
    ACTNN_EACH(i, 8) x[i] = !kColumns && first + i >= count ? first + i - count : first + i;
  }

  // A table gets a channel's value from the first element that has that channel.
  template <class T>
  ACTNN_INLINE void store(const Tile& at, char* tensor, int b, const float (&x)[2]) const {
    T* out = reinterpret_cast<T*>(tensor);
    const Index until = inner * channels < at.end ? inner * channels : at.end;
    if ((b == 0 || K != kGroupRuns) && within[b] == 0 && at.index(b) < until)
      store_one(out + channel[b], x[0]);
    if (cut(b) < 8 && at.index(b) + cut(b) < until) store_one(out + after(channel[b]), x[1]);
  }

  template <class T>
  ACTNN_INLINE void store(const Tile& at, char* tensor, int b, const Eight& x) const {
    const Index until = inner * channels < at.end ? inner * channels : at.end;
    walk(b, [&](int i, Index here, Index place) {
      if (place == 0 && at.index(b) + i < until)
        store_one(reinterpret_cast<T*>(tensor) + here, x[i]);
    });
  }
};

}  // namespace
