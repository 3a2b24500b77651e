#include "tensor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "storage.h"

static const struct {
    const char *name;
    uint8_t code, bits;
} TYPES[] = {
    {"float16", DL_FLOAT, 16}, {"float32", DL_FLOAT, 32}, {"float64", DL_FLOAT, 64}, {"bool", DL_BOOL, 8},
    {"int8", DL_INT, 8},       {"int16", DL_INT, 16},     {"int32", DL_INT, 32},     {"int64", DL_INT, 64},
    {"uint8", DL_UINT, 8},     {"uint16", DL_UINT, 16},   {"uint32", DL_UINT, 32},   {"uint64", DL_UINT, 64},
};

bool tf_read_shape(const json *list, int64_t shape[TF_MOST_RANK], size_t *elements) {
    if (!json_is(list, JSON_LIST) || list->count > TF_MOST_RANK) return false;
    *elements = 1;
    for (size_t i = 0, size; i < list->count; i++) {
        if (!json_size(json_at(list, i), &size) || __builtin_mul_overflow(*elements, size, elements)) return false;
        shape[i] = (int64_t)size;
    }
    return *elements <= SIZE_MAX / 16;
}

tunefarm_status tf_tensor_describe(tf_tensor *tensor, const json *type, bool on_gpu) {
    const json *shape = json_get(type, "shape");
    if (!tf_read_shape(shape, tensor->shape, &tensor->elements))
        return tf_fail(TUNEFARM_BAD_ARGUMENT, "a tensor's shape is missing or out of bounds");
    for (size_t i = 0; i < TF_COUNT(TYPES); i++) {
        if (!json_text_is(json_get(type, "dtype"), TYPES[i].name)) continue;
        tensor->dtype = TYPES[i].name;
        tensor->bytes = tensor->elements * (TYPES[i].bits / 8);
        tensor->dl = (dl_tensor){.device_type = on_gpu ? DL_CUDA : DL_CPU,
                                 .rank = (int32_t)shape->count,
                                 .type = {TYPES[i].code, TYPES[i].bits, 1},
                                 .shape = tensor->shape};
        return TUNEFARM_OK;
    }
    return tf_fail(TUNEFARM_BAD_ARGUMENT, "a tensor's dtype is missing or unknown");
}

tunefarm_status tf_tensor_new(const char *type_json, int32_t on_gpu, tf_tensor **tensor) {
    tf_tensor *made = calloc(1, sizeof *made);
    if (!made) return tf_no_memory();
    json type;
    tunefarm_status status = json_parse((tf_bytes){type_json, strlen(type_json)}, &type);
    if (status == TUNEFARM_OK) status = tf_tensor_describe(made, &type, on_gpu);
    if (status == TUNEFARM_OK) status = tf_allocate(on_gpu, made->bytes, &made->dl.data);
    json_free(&type);
    *tensor = status == TUNEFARM_OK ? made : NULL;
    if (!*tensor) free(made);
    return status;
}

void tf_tensor_free(tf_tensor *tensor) {
    if (tensor) tf_release(tf_tensor_on_gpu(tensor), tensor->dl.data);
    free(tensor);
}

size_t tf_tensor_bytes(const tf_tensor *tensor) { return tensor->bytes; }

static tunefarm_status check_size(const tf_tensor *tensor, size_t bytes) {
    if (bytes == tensor->bytes) return TUNEFARM_OK;
    return tf_fail(TUNEFARM_BAD_ARGUMENT, "the tensor has %zu bytes, and the buffer %zu", tensor->bytes, bytes);
}

tunefarm_status tf_tensor_write(tf_tensor *tensor, const void *data, size_t bytes) {
    TF_TRY(check_size(tensor, bytes));
    tensor->contents_id = 0;
    return tf_copy_in(tf_tensor_on_gpu(tensor), tensor->dl.data, data, bytes);
}

tunefarm_status tf_tensor_read(const tf_tensor *tensor, void *data, size_t bytes) {
    TF_TRY(check_size(tensor, bytes));
    return tf_copy_out(tf_tensor_on_gpu(tensor), data, tensor->dl.data, bytes);
}

tunefarm_status tf_tensor_poison(tf_tensor *tensor) {
    tf_workspaces_spoil();
    return tf_poison(tf_tensor_on_gpu(tensor), tensor->dl.data, tensor->bytes);
}

static double half_value(uint64_t bits) {
    int exponent = bits >> 10 & 0x1F, fraction = bits & 0x3FF;
    double magnitude = exponent == 0x1F ? (fraction ? NAN : INFINITY)
                       : exponent       ? ldexp(fraction + 0x400, exponent - 25)
                                        : ldexp(fraction, -24);
    return bits >> 15 ? -magnitude : magnitude;
}

/* The data need not be aligned. */
static inline double element(const char *data, dl_type type, size_t index) {
    union {
        uint64_t bits;
        float single;
        double real;
    } value = {0};
    if (type.code == DL_FLOAT && type.bits == 32) {
        memcpy(&value, data + index * sizeof(float), sizeof(float));
        return value.single;
    }
    memcpy(&value, data + index * (type.bits / 8), type.bits / 8);
    if (type.code == DL_FLOAT) return type.bits == 64 ? value.real : half_value(value.bits);
    int spare = 64 - type.bits;
    return type.code == DL_INT ? (double)((int64_t)(value.bits << spare) >> spare) : (double)value.bits;
}

static double compare(const char *result, const char *reference, dl_type type, size_t elements) {
    double error = 0, magnitude = 0;
    for (size_t i = 0; i < elements; i++) {
        double got = element(result, type, i), wanted = element(reference, type, i);
        if (isfinite(got) && isfinite(wanted)) {
            if (fabs(got - wanted) > error) error = fabs(got - wanted);
            if (fabs(wanted) > magnitude) magnitude = fabs(wanted);
        } else if (got != wanted && !(isnan(got) && isnan(wanted))) {
            return INFINITY;
        }
    }
    return magnitude > 0 ? error / magnitude : error;
}

tunefarm_status tf_tensor_compare(const tf_tensor *tensor, const void *reference, size_t bytes,
                                  double *relative_error) {
    TF_TRY(check_size(tensor, bytes));
    void *copy = NULL;
    if (tf_tensor_on_gpu(tensor)) TF_TRY(tf_allocate(false, bytes, &copy));
    tunefarm_status status = copy ? tf_tensor_read(tensor, copy, bytes) : TUNEFARM_OK;
    if (status == TUNEFARM_OK)
        *relative_error = compare(copy ? copy : tensor->dl.data, reference, tensor->dl.type, tensor->elements);
    free(copy);
    return status;
}
