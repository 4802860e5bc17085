/* Decodes a raw dump of an NPU's output into row-major floats, and prints the cell that most likely holds an object. */
#include <stdio.h>
#include <stdlib.h>

#include "decode.h"

enum { CHANNELS = 85, HEIGHT = 80, WIDTH = 80, OBJECTNESS = 4 };

static int8_t raw[DECODE_SRC_BYTES];
static float decoded[CHANNELS][HEIGHT][WIDTH];

int main(int argc, char **argv) {
    if (argc != 5) {
        fprintf(stderr, "usage: %s DUMP SCALE ZERO_POINT OUTPUT\n", argv[0]);
        return 2;
    }
    FILE *dump = fopen(argv[1], "rb");
    if (!dump || fread(raw, 1, sizeof raw, dump) != sizeof raw || fgetc(dump) != EOF) {
        fprintf(stderr, "%s must be a readable file of %d bytes.\n", argv[1], DECODE_SRC_BYTES);
        return 1;
    }
    fclose(dump);

    float scale = strtof(argv[2], NULL);
    float zero_point = strtof(argv[3], NULL);
    int error = decode(NULL, decoded, raw, &scale, &zero_point);
    if (error != RESTRIDE_OK) {
        fprintf(stderr, "decode returned the error %d; see decode.h.\n", error);
        return 1;
    }

    int best_y = 0, best_x = 0;
    for (int y = 0; y < HEIGHT; y++) {
        for (int x = 0; x < WIDTH; x++) {
            if (decoded[OBJECTNESS][y][x] > decoded[OBJECTNESS][best_y][best_x]) {
                best_y = y;
                best_x = x;
            }
        }
    }
    printf("cell (%d, %d) has the objectness %g\n", best_y, best_x, decoded[OBJECTNESS][best_y][best_x]);

    FILE *output = fopen(argv[4], "wb");
    if (!output || fwrite(decoded, sizeof decoded, 1, output) != 1 || fclose(output)) {
        perror(argv[4]);
        return 1;
    }
    return 0;
}
