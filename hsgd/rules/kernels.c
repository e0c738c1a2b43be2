/* The integer codecs of codecs.py, each in one pass over memory, for float32 on a CPU.
   They must give the same bits as those, so no product is fused with a sum. A norm follows them. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 64, HALF = BLOCK / 2 };
#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE float clamp(float x, float low, float high) { x = x < low ? low : x; return x > high ? high : x; }

INLINE void encode_as(const int bits, int64_t blocks, float reach, float smallest, float largest,
                      float *restrict residual, uint8_t *restrict wire,
                      const float *restrict values, const float *restrict anchor) {
  const float top = (1 << (bits - 1)) - 1;
  for (int64_t at = 0; at < blocks * BLOCK; at += BLOCK, wire += BLOCK * bits / 8 + 2) {
    float change[BLOCK];
    int32_t digits[BLOCK], peak = 0;
    if (anchor) for (int i = 0; i < BLOCK; i++) change[i] = residual[at + i] + (values[at + i] - anchor[at + i]);
    else if (values) for (int i = 0; i < BLOCK; i++) change[i] = residual[at + i] + values[at + i];
    else for (int i = 0; i < BLOCK; i++) change[i] = residual[at + i];
    for (int i = 0; i < BLOCK; i++) { /* magnitudes order as their bits do */
      int32_t size = bits_of(change[i]) & 0x7fffffff;
      peak = size > peak ? size : peak;
    }
    uint32_t exact = bits_of(clamp(float_of(peak) / reach, smallest, largest));
    uint16_t scale = (exact + 0x7fff + (exact >> 16 & 1)) >> 16;
    float step = float_of((uint32_t)scale << 16);
    for (int i = 0; i < BLOCK; i++) {
      float digit = clamp(rintf(change[i] / step), -top, top);
      residual[at + i] = change[i] - digit * step;
      digits[i] = (int32_t)digit;
    }
    if (bits == 4) for (int i = 0; i < HALF; i++) wire[i] = digits[i] + 16 * digits[HALF + i];
    if (bits == 8) for (int i = 0; i < BLOCK; i++) wire[i] = digits[i];
    if (bits == 16) for (int i = 0; i < BLOCK; i++) ((int16_t *)wire)[i] = digits[i];
    memcpy(wire + BLOCK * bits / 8, &scale, 2);
  }
}

INLINE void total_as(const int bits, int64_t blocks, int64_t count, const int8_t *const *wires,
                     const float *shares, float *restrict out, int64_t onto) {
  for (int64_t block = 0; block < blocks; block++, out += BLOCK) {
    float sum[BLOCK] = {0};
    for (int64_t sender = 0; sender < count; sender++) {
      const int8_t *wire = wires[sender] + block * (BLOCK * bits / 8 + 2);
      uint16_t scale;
      memcpy(&scale, wire + BLOCK * bits / 8, 2);
      float factor = float_of((uint32_t)scale << 16) * shares[sender];
      if (bits == 4) for (int i = 0; i < HALF; i++) {
        int32_t both = wire[i], high = (both + 8) >> 4;
        sum[i] += (both - 16 * high) * factor;
        sum[HALF + i] += high * factor;
      }
      if (bits == 8) for (int i = 0; i < BLOCK; i++) sum[i] += wire[i] * factor;
      if (bits == 16) for (int i = 0; i < BLOCK; i++) sum[i] += ((const int16_t *)wire)[i] * factor;
    }
    if (onto) for (int i = 0; i < BLOCK; i++) out[i] += sum[i];
    else for (int i = 0; i < BLOCK; i++) out[i] = sum[i];
  }
}

#define BY_BITS(kernel, ...) \
  (bits == 4 ? kernel(4, __VA_ARGS__) : bits == 8 ? kernel(8, __VA_ARGS__) : kernel(16, __VA_ARGS__))

void encode(int64_t bits, int64_t blocks, float reach, float smallest, float largest,
            float *residual, uint8_t *wire, const float *values, const float *anchor) {
  BY_BITS(encode_as, blocks, reach, smallest, largest, residual, wire, values, anchor);
}

void total(int64_t bits, int64_t blocks, int64_t count, const int8_t *const *wires,
           const float *shares, float *out, int64_t onto) {
  BY_BITS(total_as, blocks, count, wires, shares, out, onto);
}

/* Each tensor's sum of magnitudes. Short sums in floats are quick, and their total in doubles
   keeps a small change in a large tensor from being rounded away. */
void one_norms(int64_t count, const float *const *tensors, const int64_t *sizes, float *out) {
  for (int64_t tensor = 0; tensor < count; tensor++) {
    const float *values = tensors[tensor];
    double lanes[BLOCK] = {0}, sum = 0;
    int64_t at = 0;
    for (; at + 4 * BLOCK <= sizes[tensor]; at += 4 * BLOCK)
      for (int i = 0; i < BLOCK; i++)
        lanes[i] += fabsf(values[at + i]) + fabsf(values[at + BLOCK + i]) +
                    fabsf(values[at + 2 * BLOCK + i]) + fabsf(values[at + 3 * BLOCK + i]);
    for (; at < sizes[tensor]; at++) sum += fabsf(values[at]);
    for (int i = 0; i < BLOCK; i++) sum += lanes[i];
    out[tensor] = sum;
  }
}
