/* A JSON reader with bounded depth and size. Every accessor takes NULL, so that look-ups can be chained. */
#ifndef TUNEFARM_JSON_H
#define TUNEFARM_JSON_H

#include "support.h"

typedef enum { JSON_NULL, JSON_FALSE, JSON_TRUE, JSON_NUMBER, JSON_TEXT, JSON_LIST, JSON_OBJECT } json_kind;

typedef struct json {
    json_kind kind;
    char *key; /* of an object's member */
    char *text;
    double number;
    uint64_t low_bits; /* of the number's whole part, exact even where a double is not */
    struct json *items;
    size_t count;
} json;

/* The caller frees `root`, also after a failure. */
tunefarm_status json_parse(tf_bytes text, json *root);
void json_free(json *root);

/* NULL where there is no such member or item, or the value is of another kind. */
const json *json_get(const json *object, const char *key);
const json *json_at(const json *list, size_t index);
const char *json_text(const json *value);

bool json_is(const json *value, json_kind kind);
bool json_text_is(const json *value, const char *text);
/* 0 for anything but a list. */
size_t json_length(const json *list);
bool json_number(const json *value, double *number);
/* False unless the value is a whole number from 0 to 2^48, so that a sum of a few cannot overflow. */
bool json_size(const json *value, size_t *size);

#endif
