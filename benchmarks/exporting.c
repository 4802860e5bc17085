/* The loops that one would write by hand for the cases of exporting.py, and a parallel_for for the exported functions.
 * Each loop has the signature of its export. Its sizes are constants. */
#include <math.h>
#include <stdint.h>

#define PARALLEL _Pragma("omp parallel for")
#define PARALLEL_2D _Pragma("omp parallel for collapse(2)")

void parallel_for(void *pool, int count, void (*task)(void *, int), void *argument) {
    PARALLEL for (int index = 0; index < count; index++) task(argument, index);
}

int decode_loop(void *context, float *restrict dst, const int8_t *restrict src, const float *restrict scale,
                const float *restrict zero_point) {
    const float factor = *scale, offset = *zero_point;
    PARALLEL for (int c = 0; c < 85; c++)
        for (int i = 0; i < 6400; i++) dst[c * 6400 + i] = (src[(c / 16 * 6400 + i) * 16 + c % 16] - offset) * factor;
    return 0;
}

int planes_loop(void *context, float *restrict dst, const uint8_t *restrict src, const float *restrict scale) {
    const float factor = *scale;
    PARALLEL for (int i = 0; i < 640 * 640; i++)
        for (int c = 0; c < 3; c++) dst[c * 640 * 640 + i] = src[i * 3 + c] * factor;
    return 0;
}

int block_loop(void *context, float *restrict dst, const float *restrict src) {
    PARALLEL_2D for (int block = 0; block < 8 * 4; block++)
        for (int i = 0; i < 3136; i++)
            for (int c = 0; c < 16; c++) dst[(block * 3136 + i) * 16 + c] = src[(block * 16 + c) * 3136 + i];
    return 0;
}

int transpose_loop(void *context, float *restrict dst, const float *restrict src) {
    PARALLEL for (int j = 0; j < 3000; j++)
        for (int i = 0; i < 2000; i++) dst[j * 2000 + i] = src[i * 3000 + j];
    return 0;
}

int softmax_loop(void *context, float *restrict dst, const float *restrict src) {
    PARALLEL for (int row = 0; row < 256; row++) {
        const float *x = src + row * 1000;
        float *y = dst + row * 1000, maximum = x[0], sum = 0;
        for (int i = 1; i < 1000; i++) maximum = x[i] > maximum ? x[i] : maximum;
        for (int i = 0; i < 1000; i++) sum += y[i] = expf(x[i] - maximum);
        for (int i = 0; i < 1000; i++) y[i] /= sum;
    }
    return 0;
}

int quantize_loop(void *context, int8_t *restrict values, float *restrict scales, const float *restrict src) {
    PARALLEL for (int row = 0; row < 256; row++) {
        const float *x = src + row * 4096;
        float absmax = 0;
        for (int i = 0; i < 4096; i++) absmax = fabsf(x[i]) > absmax ? fabsf(x[i]) : absmax;
        const float scale = scales[row] = absmax / 127.5f;
        for (int i = 0; i < 4096; i++) {
            const float rounded = nearbyintf(x[i] / scale);
            values[row * 4096 + i] = (int8_t)(rounded > 127 ? 127 : rounded);
        }
    }
    return 0;
}
