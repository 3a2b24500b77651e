/* Test inputs from their recipes. tunefarm/core/arrays.py is the definition. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "storage.h"
#include "tensor.h"

enum { BATCH = 64, MOST_MIX = 128 };

typedef struct {
    size_t size, source_axis, step;
    size_t stride; /* in the packed tensor */
} axis;

/* A value is a hash of its index, so no source array is ever made. The packed axes fall in two groups: the `mixed`
 * ones choose a row of the mix, and the `plain` ones choose the source values that this row is applied to.
 */
typedef struct {
    float *out;
    uint32_t base;
    float offset, scale;
    size_t source_rank;
    int64_t source_shape[TF_MOST_RANK];
    axis plain[TF_MOST_RANK], mixed[TF_MOST_RANK];
    size_t plain_rank, mixed_rank, plain_count, mixed_count;
    size_t mix_rows, mix_columns;
    float mix[MOST_MIX][MOST_MIX];
} recipe;

static inline float unit_at(uint32_t base, uint32_t index) {
    uint32_t bits = index + base;
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    bits ^= bits >> 16;
    return (float)(int32_t)(bits >> 8) * 0x1p-24f;
}

static inline float value_at(const recipe *r, uint32_t index) {
    return (unit_at(r->base, index) + r->offset) * r->scale;
}

typedef struct {
    size_t index[TF_MOST_RANK], source[TF_MOST_RANK], position;
} cursor;

static cursor cursor_at(const axis *axes, size_t rank, size_t count) {
    cursor at = {0};
    for (size_t k = rank; k--; count /= axes[k].size) {
        at.index[k] = count % axes[k].size;
        at.source[axes[k].source_axis] += at.index[k] * axes[k].step;
        at.position += at.index[k] * axes[k].stride;
    }
    return at;
}

static inline void advance(cursor *at, const axis *axes, size_t rank) {
    for (size_t k = rank; k--;) {
        at->source[axes[k].source_axis] += axes[k].step;
        at->position += axes[k].stride;
        if (++at->index[k] < axes[k].size) return;
        at->index[k] = 0;
        at->source[axes[k].source_axis] -= axes[k].size * axes[k].step;
        at->position -= axes[k].size * axes[k].stride;
    }
}

static void fill_batch(const recipe *r, cursor *plain, size_t count) {
    size_t positions[BATCH];
    uint32_t starts[BATCH] = {0};
    float inside[BATCH] = {0}, values[MOST_MIX][BATCH];
    for (size_t b = 0; b < count; b++, advance(plain, r->plain, r->plain_rank)) {
        bool within = true;
        for (size_t k = 0; k < r->source_rank; k++) {
            within &= plain->source[k] < (size_t)r->source_shape[k];
            starts[b] = starts[b] * (uint32_t)r->source_shape[k] + (uint32_t)plain->source[k];
        }
        inside[b] = within;
        positions[b] = plain->position;
    }
    for (uint32_t column = 0; column < r->mix_columns; column++)
        for (size_t b = 0; b < BATCH; b++) values[column][b] = inside[b] * value_at(r, starts[b] + column);

    cursor mixed = {0};
    for (size_t m = 0; m < r->mixed_count; m++, advance(&mixed, r->mixed, r->mixed_rank)) {
        size_t row = r->mixed_rank ? mixed.source[r->source_rank - 1] : 0;
        float sums[BATCH] = {0};
        for (size_t column = 0; row < r->mix_rows && column < r->mix_columns; column++)
            for (size_t b = 0; b < BATCH; b++) sums[b] += r->mix[row][column] * values[column][b];
        for (size_t b = 0; b < count; b++) r->out[positions[b] + mixed.position] = sums[b];
    }
}

static int fill_share(int task, tvm_task_group *group, void *closure) {
    const recipe *r = closure;
    size_t share = r->plain_count / (size_t)group->task_count + 1, begin = share * (size_t)task;
    size_t end = begin + share < r->plain_count ? begin + share : r->plain_count;
    if (!r->source_rank) {
        for (size_t i = begin; i < end; i++) r->out[i] = value_at(r, (uint32_t)i);
        return 0;
    }
    cursor plain = cursor_at(r->plain, r->plain_rank, begin);
    for (size_t i = begin; i < end; i += BATCH) fill_batch(r, &plain, end - i < BATCH ? end - i : BATCH);
    return 0;
}

static bool read_mix(recipe *r, const json *mix) {
    r->mix_rows = json_length(mix) ? mix->count : 1;
    r->mix_columns = json_length(mix) ? (size_t)r->source_shape[r->source_rank - 1] : 1;
    r->mix[0][0] = 1;
    if (r->mix_rows > MOST_MIX || r->mix_columns > MOST_MIX) return false;
    for (size_t row = 0; row < json_length(mix); row++) {
        for (size_t column = 0; column < r->mix_columns; column++) {
            double factor;
            if (!json_number(json_at(json_at(mix, row), column), &factor)) return false;
            r->mix[row][column] = (float)factor;
        }
    }
    return true;
}

static bool read_packing(recipe *r, const json *packing, size_t elements) {
    const json *shape = json_get(packing, "source_shape"), *axes = json_get(packing, "axes");
    const json *mix = json_get(packing, "mix");
    size_t source_elements, stride = elements;
    if (!tf_read_shape(shape, r->source_shape, &source_elements) || json_length(axes) > TF_MOST_RANK) return false;
    if (!(r->source_rank = shape->count) || !read_mix(r, mix)) return false;
    r->plain_count = r->mixed_count = 1;
    for (size_t k = 0; k < json_length(axes); k++) {
        const json *given = json_at(axes, k);
        axis next;
        if (!json_size(json_get(given, "size"), &next.size) || !json_size(json_get(given, "step"), &next.step) ||
            !json_size(json_get(given, "source_axis"), &next.source_axis))
            return false;
        if (next.source_axis >= r->source_rank || !next.size || stride % next.size) return false;
        next.stride = stride /= next.size;
        if (json_length(mix) && next.source_axis == r->source_rank - 1) {
            r->mixed[r->mixed_rank++] = next;
            r->mixed_count *= next.size;
        } else {
            r->plain[r->plain_rank++] = next;
            r->plain_count *= next.size;
        }
    }
    return stride == 1;
}

static tunefarm_status fill_floats(const tf_tensor *tensor, const json *operand, uint32_t base, double offset,
                                   float *out) {
    const json *packing = json_get(operand, "packing");
    double scale;
    if (!json_number(json_get(operand, "scale"), &scale))
        return tf_fail(TUNEFARM_BAD_ARGUMENT, "an operand lacks its scale");
    recipe *r = calloc(1, sizeof *r);
    if (!r) return tf_no_memory();
    r->out = out;
    r->base = base;
    r->offset = (float)offset;
    r->scale = (float)scale;
    r->plain_count = tensor->elements;
    bool valid = !json_is(packing, JSON_OBJECT) || read_packing(r, packing, tensor->elements);
    if (valid) tf_parallel_launch(fill_share, r, 0);
    free(r);
    return valid ? TUNEFARM_OK : tf_fail(TUNEFARM_BAD_ARGUMENT, "an operand's packing does not fit its shape");
}

static tunefarm_status fill_narrowed(const tf_tensor *tensor, const json *operand, uint32_t base, double offset,
                                     void *out) {
    float *wide = malloc(tensor->elements * sizeof *wide);
    if (!wide) return tf_no_memory();
    tunefarm_status status = fill_floats(tensor, operand, base, offset, wide);
    for (size_t i = 0; status == TUNEFARM_OK && i < tensor->elements; i++) {
        if (tensor->dl.type.code == DL_FLOAT)
            ((uint16_t *)out)[i] = tf_half_bits(wide[i]);
        else
            ((int8_t *)out)[i] = (int8_t)fmaxf(fminf(wide[i], INT8_MAX), INT8_MIN);
    }
    free(wide);
    return status;
}

static tunefarm_status fill_other(const tf_tensor *tensor, const json *operand, uint32_t base, double offset,
                                  char *out) {
    dl_type type = tensor->dl.type;
    double spread = 0; /* Recipes from before there was a spread are one constant. */
    json_number(json_get(operand, "spread"), &spread);
    bool too_large = type.code != DL_FLOAT && fabs(offset) + fabs(spread) >= 0x1p63;
    if (json_is(json_get(operand, "packing"), JSON_OBJECT) || too_large)
        return tf_fail(TUNEFARM_BAD_ARGUMENT, "an operand of %s is packed, or its offset is too large", tensor->dtype);
    for (size_t i = 0; i < tensor->elements; i++) {
        double above = unit_at(base, (uint32_t)i) * spread;
        union {
            uint64_t bits;
            double real;
        } value = {.real = offset + (type.code == DL_FLOAT ? above : floor(above))};
        if (type.code == DL_BOOL) value.bits = value.real != 0;
        if (type.code == DL_INT || type.code == DL_UINT) value.bits = (uint64_t)(int64_t)value.real;
        if (type.code == DL_FLOAT && type.bits == 16) value.bits = tf_half_bits(value.real);
        memcpy(out + i * (type.bits / 8), &value, type.bits / 8);
    }
    return TUNEFARM_OK;
}

static tunefarm_status fill(const tf_tensor *tensor, const json *operand, void *out) {
    const json *seed = json_get(operand, "seed");
    double offset;
    if (!json_is(seed, JSON_NUMBER) || !json_number(json_get(operand, "offset"), &offset))
        return tf_fail(TUNEFARM_BAD_ARGUMENT, "an operand lacks its seed or its offset");
    uint32_t base = (uint32_t)seed->low_bits * 0x9E3779B9u;
    if (strcmp(tensor->dtype, "float32") == 0) return fill_floats(tensor, operand, base, offset, out);
    bool is_narrow = strcmp(tensor->dtype, "float16") == 0 || strcmp(tensor->dtype, "int8") == 0;
    if (is_narrow && json_is(json_get(operand, "packing"), JSON_OBJECT))
        return fill_narrowed(tensor, operand, base, offset, out);
    return fill_other(tensor, operand, base, offset, out);
}

tunefarm_status tf_tensor_fill(tf_tensor *tensor, const char *operand_json) {
    if (!tensor->bytes) return TUNEFARM_OK;
    void *staged = NULL;
    if (tf_tensor_on_gpu(tensor)) TF_TRY(tf_allocate(false, tensor->bytes, &staged));
    json operand;
    tunefarm_status status = json_parse((tf_bytes){operand_json, strlen(operand_json)}, &operand);
    if (status == TUNEFARM_OK) status = fill(tensor, &operand, staged ? staged : tensor->dl.data);
    if (status != TUNEFARM_OK || !json_size(json_get(&operand, "reuse_bytes"), &tensor->reuse_bytes))
        tensor->reuse_bytes = 0;
    tensor->contents_id = 0;
    if (status == TUNEFARM_OK && staged) status = tf_tensor_write(tensor, staged, tensor->bytes);
    json_free(&operand);
    free(staged);
    return status;
}
