/* The codec of two_bits.py, which describes it, for float32 on a CPU. Decoding gives the same bits
   as that does. Encoding sums in another order, and so may round a value at a threshold otherwise. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { SIDE = 128, PLANE = 16, BLOCK_BYTES = 2 * PLANE + 2, LOW = 3, HIGH = 10 };
#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }

INLINE void unpack(const uint8_t *plane, int32_t *restrict bits) {
  int32_t wide[PLANE];
  for (int j = 0; j < PLANE; j++) wide[j] = plane[j];
  for (int k = 0; k < 8; k++) for (int j = 0; j < PLANE; j++) bits[PLANE * k + j] = wide[j] >> k & 1;
}

INLINE void pack(const int32_t *bits, uint8_t *restrict plane) {
  int32_t wide[PLANE] = {0};
  for (int k = 0; k < 8; k++) for (int j = 0; j < PLANE; j++) wide[j] |= bits[PLANE * k + j] << k;
  for (int j = 0; j < PLANE; j++) plane[j] = wide[j];
}

INLINE void signs_of(const uint8_t *header, float *restrict signs) {
  int32_t bits[SIDE];
  unpack(header, bits);
  for (int i = 0; i < SIDE; i++) signs[i] = 1 - 2 * bits[i];
}

/* Sums and differences of neighbours. Seven such stages are a product with Hadamard's matrix. */
INLINE void stage(const float *restrict from, float *restrict to) {
  for (int i = 0; i < SIDE / 2; i++) {
    to[i] = from[2 * i] + from[2 * i + 1];
    to[SIDE / 2 + i] = from[2 * i] - from[2 * i + 1];
  }
}

/* The result is in `to`, and `from` is spent. */
static void hadamard(float *restrict from, float *restrict to) {
  for (int twice = 0; twice < 3; twice++) { stage(from, to); stage(to, from); }
  stage(from, to);
}

/* Sixteen sums side by side, since a compiler may not reorder a single one. */
INLINE float dot(const float *a, const float *b) {
  float sums[PLANE] = {0}, total = 0;
  for (int k = 0; k < SIDE; k += PLANE) for (int j = 0; j < PLANE; j++) sums[j] += a[k + j] * b[k + j];
  for (int j = 0; j < PLANE; j++) total += sums[j];
  return total;
}

INLINE void encode_block(const float *values, int count, const float *signs, uint8_t *wire) {
  float x[SIDE] = {0}, w[SIDE];
  int32_t first[SIDE], second[SIDE], peak_bits = 0x00800000, has_zeros = 0;
  memcpy(x, values, 4 * count);
  for (int i = 0; i < SIDE; i++) { /* magnitudes order as their bits do */
    int32_t size = bits_of(x[i]) & 0x7fffffff;
    peak_bits = size > peak_bits ? size : peak_bits;
    second[i] = (size != 0) | (i >= count);
    has_zeros |= !second[i];
  }
  float peak = float_of(peak_bits);
  for (int i = 0; i < SIDE; i++) x[i] = x[i] / peak * signs[i];
  float power = dot(x, x), threshold = has_zeros ? INFINITY : 0.9816f * sqrtf(SIDE * power);
  hadamard(x, w);
  for (int i = 0; i < SIDE; i++) w[i] *= signs[i];
  hadamard(w, x);
  for (int i = 0; i < SIDE; i++) {
    first[i] = x[i] < 0;
    x[i] = fabsf(x[i]);
    w[i] = x[i] > threshold ? HIGH : LOW;
    second[i] = has_zeros ? second[i] : x[i] > threshold;
  }
  float fit = dot(x, w), scale = power / (fit < 1 ? 1 : fit) * peak;
  scale = scale > 0x1p110f ? 0x1p110f : scale < 0x1p-120f ? 0 : scale;
  uint32_t exact = bits_of(has_zeros ? -scale : scale);
  uint16_t rounded = (exact + 0x7fff + (exact >> 16 & 1)) >> 16;
  pack(first, wire);
  pack(second, wire + PLANE);
  memcpy(wire + 2 * PLANE, &rounded, 2);
}

INLINE void decode_block(const uint8_t *wire, const float *signs, float *values, int count) {
  float x[SIDE], w[SIDE];
  int32_t first[SIDE], second[SIDE];
  uint16_t rounded;
  unpack(wire, first);
  unpack(wire + PLANE, second);
  memcpy(&rounded, wire + 2 * PLANE, 2);
  float scale = float_of((uint32_t)rounded << 16);
  int32_t is_dense = !(scale < 0);
  for (int i = 0; i < SIDE; i++) x[i] = (LOW + (HIGH - LOW) * (second[i] & is_dense)) * (1 - 2 * first[i]);
  hadamard(x, w);
  for (int i = 0; i < SIDE; i++) w[i] *= signs[i];
  hadamard(w, x);
  for (int i = 0; i < SIDE; i++) x[i] = x[i] == 0 ? 0x1p-40f : x[i] * signs[i];
  for (int i = 0; i < SIDE; i++) x[i] = x[i] * (second[i] | is_dense) * fabsf(scale);
  memcpy(values, x, 4 * count);
}

void encode_two_bits(int64_t pieces, int64_t length, const float *values, const uint8_t *header,
                     uint8_t *wire) {
  float signs[SIDE];
  signs_of(header, signs);
  for (; pieces--; values += length) {
    memcpy(wire, header, PLANE);
    int64_t at = 0;
    for (wire += PLANE; at + SIDE <= length; at += SIDE, wire += BLOCK_BYTES)
      encode_block(values + at, SIDE, signs, wire);
    if (at < length) encode_block(values + at, length - at, signs, wire), wire += BLOCK_BYTES;
  }
}

void decode_two_bits(int64_t pieces, int64_t length, const uint8_t *wire, float *values) {
  float signs[SIDE];
  for (; pieces--; values += length) {
    signs_of(wire, signs);
    int64_t at = 0;
    for (wire += PLANE; at + SIDE <= length; at += SIDE, wire += BLOCK_BYTES)
      decode_block(wire, signs, values + at, SIDE);
    if (at < length) decode_block(wire, signs, values + at, length - at), wire += BLOCK_BYTES;
  }
}
