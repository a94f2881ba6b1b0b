/* The interface of both native libraries. It is plain C and names nothing of PyTorch, so one
 * build serves every torch version. docs/format.md describes the bytes. */
#ifndef ACTNN_H
#define ACTNN_H

#include <stdint.h>

#define ACTNN_ABI_VERSION 3
#define ACTNN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { ACTNN_FLOAT32 = 0, ACTNN_BFLOAT16 = 1, ACTNN_FLOAT16 = 2 };

/* Every function returns ACTNN_OK, one of these, or a positive CUDA error. */
enum { ACTNN_OK = 0, ACTNN_BAD_ARGUMENT = -1, ACTNN_BAD_SIZE = -2 };

typedef struct {
  void* stream;     /* CUDA */
  int32_t device;   /* CUDA */
  int32_t threads;  /* CPU */
  int32_t portable; /* CPU: do without AVX2 even where it exists */
} actnn_launch;

/* Element i belongs to channel c = i / inner % channels. Packing maps x to
 * (x - table[c]) * table[channels + c], and unpacking y to y * table[channels + c] + table[c]. */
typedef struct {
  const float* table; /* null: this axis is not used */
  int64_t channels;
  int64_t inner;
} actnn_axis;

typedef struct {
  int64_t count; /* elements in the whole tensor */
  int32_t dtype;
  int32_t bits;
  int32_t dither;
  int32_t rotate;
  actnn_axis axes[2]; /* applied in order by pack, in reverse by unpack */
  /* Null, or group g has starts[g + 1] - starts[g] bits; `bits` is then at least their average. */
  const int64_t* starts;
} actnn_format;

/* Output i of a pooling may come from the input indices origins[i / inner % places] + offsets[k].
 */
typedef struct {
  int64_t count;
  int64_t inner;
  int64_t places;
  const int64_t* origins;
  const int64_t* offsets; /* ascending */
  int32_t size;           /* of offsets, at most 2^bits */
  int32_t bits;
} actnn_windows;

enum { ACTNN_DITHER = 0, ACTNN_STOCHASTIC = 1, ACTNN_NEAREST = 2 };

/* The general format. Element i has the grid g = i / group, of n in all. table[g] is its offset or
 * its zero point; table[n + g] is its step when decoding, and the reciprocal when encoding. */
typedef struct {
  int64_t count;
  int64_t group;
  int64_t row; /* elements after which the codes begin a new octet; it divides `count` */
  int32_t dtype;
  int32_t bits;
  int32_t rounding;
  int32_t zero_point;
  const float* table;
  const int64_t* starts; /* null, or row r has starts[r + 1] - starts[r] bits */
  const uint64_t* seed;
} actnn_grids;

/* What becomes of the factors of a table: they are copied, or inverted; or they are scales, or
 * inverse scales, from which come scales that are positive and finite. Beside inverse scales, which
 * are a norm's, a NaN stays. */
enum { ACTNN_COPY = 0, ACTNN_INVERT = 1, ACTNN_SCALES = 2, ACTNN_INVERSE_SCALES = 3 };

/* Makes the table of an actnn_axis from two vectors. Null shifts are 0, and null factors 1. */
typedef struct {
  const void* shifts;
  const void* factors;
  float* table;
  int64_t channels;
  int32_t dtype; /* of the vectors */
  int32_t how;
} actnn_table;

/* Beside ACTNN_SCALES and ACTNN_INVERSE_SCALES, which the caller gives: none, or rows' lengths. */
enum { ACTNN_NO_AXIS = 0, ACTNN_LENGTHS = 1 };

/* A value in one buffer: the table of the outer axis at 0, then those of the columns and of a
 * norm's bias and weight, if it has them, then the payload. Offsets are multiples of 16. */
typedef struct {
  int64_t count;
  int32_t dtype, bits, dither, rotate;
  int32_t outer;
  int32_t has_columns; /* then the value is a matrix of `channels` rows of `inner` elements */
  int64_t channels, inner;
  int64_t affine_channels, affine_inner;
  int64_t columns_at, affine_at, payload_at, bytes;
} actnn_layout;

/* `scratch` has room for 2 * (channels + inner) + 2 floats, or without columns for 2 * channels.
 * The CPU library finds its own. */
typedef struct {
  uint8_t* buffer;
  int64_t bytes;
  float* scratch;
  const void* values;
  uint64_t seed;
  const uint64_t* salt;
  const void *centres, *scales; /* of the outer axis, if the caller gives it */
  const void *bias, *weight;
  int32_t axis_dtype, affine_dtype;
} actnn_keep_job;

/* As for actnn_unpack. With `affine`, bias and weight apply in place of the outer axis. */
typedef struct {
  const uint8_t* buffer;
  int64_t bytes;
  float* scratch;
  void* out;
  int64_t start, stop;
  const uint8_t* mask;
  int64_t mask_bytes;
  int32_t add, affine;
} actnn_rebuild_job;

ACTNN_API int actnn_abi_version(void);
ACTNN_API const char* actnn_target(void);
ACTNN_API const char* actnn_error_text(int status);

/* `salt` is null, or a number in device memory that is added to the seed when the kernel runs. */
ACTNN_API int actnn_pack(const actnn_launch* launch, const actnn_format* format, const void* values,
                         uint64_t seed, const uint64_t* salt, uint8_t* payload, int64_t bytes);

/* Writes elements [start, stop) to `out`, or adds them to it if `add` is set. `start` is the first
 * element of a group. `mask` is null, or has a bit for every element of the tensor: where that is
 * clear, the result is 0. */
ACTNN_API int actnn_unpack(const actnn_launch* launch, const actnn_format* format,
                           const uint8_t* payload, int64_t bytes, int64_t start, int64_t stop,
                           int32_t add, const uint8_t* mask, int64_t mask_bytes, void* out);

/* Fills bfloat16 tables, of centres and then scales, for a contiguous matrix. Each row gets its
 * length as a scale, unless `moments` is such a table for the rows already, in float; exactly one
 * of that and `row_table` is null. Columns are measured after the rows are scaled, on a sample of
 * them. `column_table` may be null. */
ACTNN_API int actnn_scale_matrix(const actnn_launch* launch, int32_t dtype, int64_t rows,
                                 int64_t width, const void* values, const float* moments,
                                 uint16_t* row_table, uint16_t* column_table);

/* One or two tables. */
ACTNN_API int actnn_fill_tables(const actnn_launch* launch, const actnn_table* tables,
                                int32_t count);

/* These two call the functions above, so that the host makes one call for a value. */
ACTNN_API int actnn_keep(const actnn_launch* launch, const actnn_layout* layout,
                         const actnn_keep_job* job);

ACTNN_API int actnn_rebuild(const actnn_launch* launch, const actnn_layout* layout,
                            const actnn_rebuild_job* job);

/* Bit i is 0 where values[i] <= low or values[i] >= high. `relu` is null, or receives the ReLU of
 * the values and may be `values` itself; -0 stays -0 there if `keep_negative_zero` is set. */
ACTNN_API int actnn_pack_mask(const actnn_launch* launch, int32_t dtype, int64_t count,
                              const void* values, float low, float high, void* relu,
                              int32_t keep_negative_zero, uint8_t* mask, int64_t bytes);

/* out[i] = values[i] * (bit start + i ? on : off), where a factor of 0 gives 0 whatever the value.
 * `out` may be `values` itself. */
ACTNN_API int actnn_apply_mask(const actnn_launch* launch, int32_t dtype, int64_t count,
                               const void* values, const uint8_t* mask, int64_t bytes,
                               int64_t start, float on, float off, void* out);

ACTNN_API int actnn_pack_positions(const actnn_launch* launch, const actnn_windows* windows,
                                   const int64_t* indices, uint8_t* codes, int64_t bytes);

ACTNN_API int actnn_unpack_positions(const actnn_launch* launch, const actnn_windows* windows,
                                     const uint8_t* codes, int64_t bytes, int64_t* indices);

/* `values` and `out` hold elements [start, stop). To encode, both ends lie between octets. */
ACTNN_API int actnn_encode(const actnn_launch* launch, const actnn_grids* grids, uint8_t* codes,
                           int64_t bytes, const void* values, int64_t start, int64_t stop);

ACTNN_API int actnn_decode(const actnn_launch* launch, const actnn_grids* grids,
                           const uint8_t* codes, int64_t bytes, void* out, int64_t start,
                           int64_t stop);

/* Raises every code to at least its zero point. */
ACTNN_API int actnn_rectify(const actnn_launch* launch, const actnn_grids* grids, uint8_t* codes,
                            int64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
