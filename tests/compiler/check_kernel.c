/* Runs one kernel on the board's runtime, and prints each output's error. It serves where the tests' own process cannot.
 *
 *     check_kernel LIBRARY NAME OUTPUT_COUNT INPUT_JSON... OUTPUT_JSON... EXPECTED_FILE...
 *
 * On x86 it stands in for AVX-VNNI where the CPU lacks it: each such instruction traps, and is done here.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "measure.h"

#ifdef __x86_64__
enum { VPDPBUSD = 0x50, VPDPWSSD = 0x52, HALF = 16 };
/* Offsets in the state that XSAVE writes. */
enum { LOW_HALVES = 160, PARTS_IN_USE = 512, HIGH_HALVES = 576, HIGH_HALVES_BIT = 4 };

typedef union {
    uint8_t unsigned_bytes[32];
    int8_t bytes[32];
    int16_t words[16];
    uint32_t sums[8];
} ymm;

static ymm saved_register(const uint8_t *state, int number) {
    ymm value = {0};
    memcpy(value.bytes, state + LOW_HALVES + number * HALF, HALF);
    if (state[PARTS_IN_USE] & HIGH_HALVES_BIT) memcpy(value.bytes + HALF, state + HIGH_HALVES + number * HALF, HALF);
    return value;
}

static void save_register(uint8_t *state, int number, ymm value) {
    if (!(state[PARTS_IN_USE] & HIGH_HALVES_BIT)) memset(state + HIGH_HALVES, 0, 16 * HALF);
    state[PARTS_IN_USE] |= HIGH_HALVES_BIT;
    memcpy(state + LOW_HALVES + number * HALF, value.bytes, HALF);
    memcpy(state + HIGH_HALVES + number * HALF, value.bytes + HALF, HALF);
}

/* Of a memory operand. `next` starts at the ModRM byte, and ends after the instruction. */
static const void *address(const greg_t *saved, const uint8_t **next, int high_index, int high_base) {
    static const int GENERAL[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    int mode = **next >> 6, base = *(*next)++ & 7, has_index = base == 4;
    greg_t sum = 0;
    if (has_index) {
        int index = high_index | (**next >> 3 & 7);
        if (index != 4) sum = saved[GENERAL[index]] * (1 << (**next >> 6));
        base = *(*next)++ & 7;
    }
    int has_base = mode != 0 || base != 5;
    if (has_base) sum += saved[GENERAL[high_base | base]];
    if (mode == 1) sum += (int8_t)*(*next)++;
    if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, *next, sizeof displacement);
        *next += sizeof displacement;
        sum += displacement;
    }
    return has_base || has_index ? (const void *)sum : *next + sum;
}

static void emulate_vnni(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;
    uint8_t *state = (uint8_t *)saved->fpregs;
    const uint8_t *code = (const uint8_t *)saved->gregs[REG_RIP], *next = code + 4;
    int is_vex_66_0f38 = code[0] == 0xC4 && (code[1] & 0x1F) == 2 && (code[2] & 0x83) == 1;
    if (!is_vex_66_0f38 || (code[3] != VPDPBUSD && code[3] != VPDPWSSD)) abort();
    int target = (~code[1] >> 4 & 8) | (code[4] >> 3 & 7), high_base = ~code[1] >> 2 & 8;
    ymm result = saved_register(state, target), left = saved_register(state, ~code[2] >> 3 & 15), right = {0};
    size_t bytes = code[2] & 4 ? 2 * HALF : HALF;
    if (code[4] >> 6 == 3)
        right = saved_register(state, high_base | (*next++ & 7));
    else
        memcpy(&right, address(saved->gregs, &next, ~code[1] >> 3 & 8, high_base), bytes);
    if (code[3] == VPDPBUSD)
        for (int i = 0; i < 32; i++) result.sums[i / 4] += (uint32_t)(left.unsigned_bytes[i] * right.bytes[i]);
    else
        for (int i = 0; i < 16; i++) result.sums[i / 2] += (uint32_t)(left.words[i] * right.words[i]);
    memset(result.bytes + bytes, 0, sizeof result - bytes);
    save_register(state, target, result);
    saved->gregs[REG_RIP] = (greg_t)next;
}
#endif

static void must(tunefarm_status status) {
    if (status == TUNEFARM_OK) return;
    fprintf(stderr, "%s\n", tunefarm_error());
    exit(1);
}

static void *contents(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) abort();
    void *data = malloc(*bytes = (size_t)ftell(file));
    rewind(file);
    if (!data || fread(data, 1, *bytes, file) != *bytes) abort();
    fclose(file);
    return data;
}

int main(int count, char **words) {
#ifdef __x86_64__
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate_vnni, .sa_flags = SA_SIGINFO}, NULL);
#endif
    size_t image_bytes, outputs = strtoul(words[3], NULL, 10), total = (size_t)count - 4 - outputs;
    size_t inputs = total - outputs;
    char **recipes = words + 4, **expected_files = recipes + total;
    void *image = contents(words[1], &image_bytes);
    tf_library *library;
    tf_kernel *kernel;
    tf_tensor *tensors[total];
    must(tf_library_open(image, image_bytes, &library));
    must(tf_library_kernel(library, words[2], &kernel));
    for (size_t i = 0; i < total; i++) {
        must(tf_tensor_new(recipes[i], 0, &tensors[i]));
        must(i < inputs ? tf_tensor_fill(tensors[i], recipes[i]) : tf_tensor_poison(tensors[i]));
    }
    double elapsed_ms, error;
    must(tf_kernel_run(kernel, tensors, total, 1, &elapsed_ms));
    for (size_t i = 0; i < outputs; i++) {
        size_t expected_bytes;
        void *expected = contents(expected_files[i], &expected_bytes);
        must(tf_tensor_compare(tensors[inputs + i], expected, expected_bytes, &error));
        printf("%.17g\n", error);
    }
    return 0;
}
