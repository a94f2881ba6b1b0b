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
typedef float Runs[4][2];  // of each block: the values at its start and at its end

ACTNN_INLINE float number_in(int64_t constant) { return bit_cast<float>(uint32_t(constant)); }

// What all tensors end with. Unless that is single elements, they are aligned to 16 bytes too.
enum Ending { kElements, kOctets, kGroups };

// Every lane must reach every shuffle and barrier, so a team beyond the end runs too. It reads the
// first group of its tile, so that no load waits for a branch, and it writes nothing.
template <class IndexType, Ending E>
struct Tile {
  typedef IndexType Index;
  static constexpr Ending kEnding = E;

  Index stop, size;
  Index start, end;
  Index group, first;  // this thread's, and its element x[0][0]
  bool is_live;
  int lane;

  // The constants are the first element, the end, and the size of a tile.
  ACTNN_INLINE explicit Tile(const int64_t* k)
      : stop(k[1]), size(k[2]), lane(threadIdx.x % kLanes) {
    start = Index(k[0]) + Index(blockIdx.x) * size;
    end = start + size < stop ? start + size : stop;
    const Index own = start + threadIdx.x / kLanes * kGroup;
    is_live = own < end, group = (is_live ? own : start) / kGroup;
    first = group * kGroup + lane * 8;
  }

  ACTNN_INLINE Index index(int b) const { return first + b * kBlock; }

  ACTNN_INLINE bool is_inside(int b, int i = 0) const {
    return E == kGroups || index(b) + (E == kOctets ? 0 : i) < end;
  }

  ACTNN_INLINE bool has(int b, int i = 0) const { return is_live && is_inside(b, i); }

  template <class T>
  ACTNN_INLINE void load(const char* tensor, int b, Eight& x) const {
    const T* values = reinterpret_cast<const T*>(tensor);
    if constexpr (E == kElements)
      load_narrow(values, index(b), end, x);
    else
      load_wide(is_inside(b) ? values + first + b * kBlock : values + start, x);
  }

  // With `Finite`, whatever lies beyond the end of the type becomes its largest number.
  template <class T, bool Finite>
  ACTNN_INLINE void store(char* tensor, int b, const Eight& given) const {
    T* out = reinterpret_cast<T*>(tensor);
    constexpr bool kSaturates = Finite && E != kElements && kConversionSaturates && sizeof(T) == 2;
    Eight x;
    ACTNN_EACH(i, 8)
    x[i] =
        Finite && !kSaturates ? DeviceBasics::clamp(given[i], -kLargest<T>, kLargest<T>) : given[i];
    if (!has(b)) return;
    if constexpr (E == kElements)
      store_narrow(out, int64_t(index(b)), int64_t(end), x);
    else
      store_wide<kSaturates>(out + first + b * kBlock, x);
  }

  ACTNN_INLINE void mask(const char* bits, int b, const Eight& x, Eight& out) const {
    const uint32_t byte = uint8_t(is_inside(b) ? (bits + first / 8)[b * kLanes] : bits[start / 8]);
    ACTNN_EACH(i, 8) out[i] = byte >> i & 1 ? x[i] : 0.0f;
  }
};

ACTNN_INLINE uint32_t high_product(uint32_t a, uint32_t b) { return __umulhi(a, b); }
ACTNN_INLINE uint64_t high_product(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

// A GPU has no divider. The constants are the divisor, and the multiplier and the shift that divide
// any number exactly whose top bit is clear.
template <class Index>
ACTNN_INLINE Index divided(Index number, const int64_t* k, Index& remainder) {
  const Index quotient = high_product(Index(2 * number), Index(k[1])) >> uint32_t(k[2]);
  remainder = number - quotient * Index(k[0]);
  return quotient;
}

// The lesser of a number and its difference from another, which may wrap around. So it is the
// remainder of a number below twice its divisor.
template <class Index>
ACTNN_INLINE Index reduced(Index number, Index by) {
  Index less = number - by;
#ifdef __CUDA_ARCH__  // the compiler would make three instructions of these two, which Hopper joins
  if constexpr (sizeof(Index) == 4) {
    asm("min.u32 %0, %0, %1;" : "+r"(less) : "r"(number));
    return less;
  }
#endif
  return less < number ? less : number;
}

// How elements fall into channels: in runs of whole groups, half groups, octets or quads, or of at
// least eight elements; or one each, in rows of whole groups, half groups or octets; or otherwise.
enum Kind {
  kGroupRuns,
  kHalfRuns,
  kOctetRuns,
  kQuadRuns,
  kSplitRuns,
  kGroupColumns,
  kHalfColumns,
  kOctetColumns,
  kAnyhow
};

// Element i belongs to channel i / inner % channels. Unless it `Wraps`, each run has its own.
template <class Tile, Kind K, bool Wraps>
struct Axis {
  typedef typename Tile::Index Index;
  static constexpr Kind kKind = K;
  static constexpr bool kColumns = K == kGroupColumns || K == kHalfColumns || K == kOctetColumns;
  static constexpr bool kSplits = K == kQuadRuns || K == kSplitRuns;
  // So many blocks in a row always lie in one run, or in one row of columns.
  static constexpr int kTogether = K == kGroupRuns || K == kGroupColumns ? 4
                                   : K == kHalfRuns || K == kHalfColumns ? 2
                                                                         : 1;

  const int64_t* by_inner;
  Index inner, channels, channel[4];
  Index rest[4];  // how many elements follow a block's first in its run

  // Each list of constants divides by its size, and goes on with what a block adds to the
  // remainder. That of `inner` ends with what a block adds to the quotient.
  ACTNN_INLINE Axis(const Tile& at, const int64_t* by_inner_, const int64_t* by_channels)
      : by_inner(by_inner_), inner(kColumns ? 1 : by_inner[0]), channels(by_channels[0]) {
    Index place = 0;
    channel[0] = kColumns ? at.first : divided(at.first, by_inner, place);
    rest[0] = inner - 1 - place;
    if constexpr (Wraps) divided(channel[0], by_channels, channel[0]);
#ifdef __CUDA_ARCH__  // or the compiler would divide again at each use, to save these registers
    if constexpr (sizeof(Index) == 4 && K == kOctetRuns)
      asm volatile("" : "+r"(channel[0]), "+r"(rest[0]));
#endif
    const Index runs = Wraps ? by_channels[3] : by_inner[4];
    ACTNN_EACH(b, 3) {
      const bool goes_on = (b + 1) % kTogether;
      if constexpr (kColumns) {
        rest[b + 1] = 0;
        channel[b + 1] = goes_on ? channel[b] + kBlock : wrapped(channel[b] + runs);
      } else if (goes_on) {
        rest[b + 1] = rest[b] - kBlock, channel[b + 1] = channel[b];
      } else {
        // The difference wraps around, and so sets its top bit, if one more run has ended.
        const Index less = rest[b] - Index(by_inner[3]);
        channel[b + 1] = wrapped(channel[b] + runs + (less >> (8 * sizeof(Index) - 1)));
        rest[b + 1] = reduced(less, Index(0 - inner));
      }
    }
  }

  ACTNN_INLINE Index within(int b) const { return inner - 1 - rest[b]; }
  ACTNN_INLINE Index wrapped(Index one) const { return Wraps ? reduced(one, channels) : one; }

  // How many elements of a block lie in the run that it starts in.
  ACTNN_INLINE int cut(int b) const { return kSplits && rest[b] < 7 ? int(rest[b]) + 1 : 8; }

  // Whether element i of a block takes the first of its two values.
  ACTNN_INLINE bool is_early(int b, int i) const {
    return K == kQuadRuns ? i < 4 : K != kSplitRuns || i == 0 || Index(i) <= rest[b];
  }

  // The channel of a block's second value. If no element takes that, any channel will do.
  ACTNN_INLINE Index late(int b) const {
    return wrapped(channel[b] + ((K == kSplitRuns && Wraps) || cut(b) < 8));
  }

  ACTNN_INLINE float pick(const Runs& values, int b, int i) const {
    return is_early(b, i) ? values[b][0] : values[b][1];
  }

  // Calls body(i, channel, within) for each element of a block.
  template <class Body>
  ACTNN_INLINE void walk(int b, Body body) const {
    Index here = channel[b], place = within(b);
    ACTNN_EACH(i, 8) {
      body(i, here, place);
      if (kColumns || ++place == inner) place = 0, here = kColumns ? here + 1 : wrapped(here + 1);
    }
  }

  template <class T>
  ACTNN_INLINE void load(const char* tensor, int b, float (&x)[2]) const {
    const T* values = reinterpret_cast<const T*>(tensor);
    x[0] = load_one(values + channel[b]);
    x[1] = kSplits ? load_one(values + late(b)) : x[0];
  }

  template <class T>
  ACTNN_INLINE void load(const char* tensor, int b, Eight& x) const {
    const T* values = reinterpret_cast<const T*>(tensor);
    if constexpr (kColumns)
      load_wide(values + channel[b - b % kTogether] + b % kTogether * kBlock, x);
    else
      walk(b, [&](int i, Index here, Index) { x[i] = load_one(values + here); });
  }

  // For an `inner` of 1, and at least eight channels.
  ACTNN_INLINE void position(int b, Eight& x) const {
    const float first = float(channel[b - b % kTogether]), count = float(channels);
    ACTNN_EACH(i, 8) {
      x[i] = first + (b % kTogether * kBlock + i);
      if (!kColumns && x[i] >= count) x[i] -= count;
    }
  }

  // A table gets a channel's value from the first element that has that channel.
  ACTNN_INLINE bool fills(const Tile& at, int b, int i) const {
    return at.has(b, i) && (!Wraps || at.index(b) + i < inner * channels);
  }

  template <class T>
  ACTNN_INLINE void store(const Tile& at, char* tensor, int b, const float (&x)[2]) const {
    T* out = reinterpret_cast<T*>(tensor);
    // All threads of a run have its value. Choosing one costs more than letting them all write.
    if (b % kTogether == 0 && (!Wraps || within(b) == 0) && fills(at, b, 0))
      store_one(out + channel[b], x[0]);
    if (cut(b) < 8 && fills(at, b, cut(b))) store_one(out + late(b), x[1]);
  }

  template <class T>
  ACTNN_INLINE void store(const Tile& at, char* tensor, int b, const Eight& x) const {
    walk(b, [&](int i, Index here, Index place) {
      if (place == 0 && fills(at, b, i)) store_one(reinterpret_cast<T*>(tensor) + here, x[i]);
    });
  }
};

}  // namespace
