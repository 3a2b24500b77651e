#include "json.h"

#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEPTH = 32, MOST_VALUES = 2000000, MOST_NUMBER_CHARS = 63 };

typedef struct {
    const char *at, *end;
    size_t values;
    locale_t locale; /* the application's own may want a decimal comma */
} parser;

static bool parse_value(parser *p, json *value, int depth);

static void skip_space(parser *p) {
    while (p->at < p->end && *p->at && strchr(" \t\r\n", *p->at)) p->at++;
}

static bool take(parser *p, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, word, length) != 0) return false;
    p->at += length;
    return true;
}

static bool take_token(parser *p, const char *token) {
    skip_space(p);
    return take(p, token);
}

static bool parse_code_unit(parser *p, uint32_t *unit) {
    char digits[5] = {0};
    if (p->end - p->at < 4) return false;
    memcpy(digits, p->at, 4);
    p->at += 4;
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    return strspn(digits, "0123456789abcdefABCDEF") == 4;
}

static bool parse_unicode_escape(parser *p, char **out) {
    uint32_t point, low;
    if (!parse_code_unit(p, &point) || point == 0) return false;
    if (point >= 0xD800 && point < 0xE000) {
        if (point >= 0xDC00 || !take(p, "\\u") || !parse_code_unit(p, &low) || low >> 10 != 0xDC00 >> 10) return false;
        point = 0x10000 + ((point & 0x3FF) << 10 | (low & 0x3FF));
    }
    static const unsigned char LEADS[] = {0x00, 0xC0, 0xE0, 0xF0};
    int following = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *(*out)++ = (char)(LEADS[following] | point >> 6 * following);
    while (following--) *(*out)++ = (char)(0x80 | (point >> 6 * following & 0x3F));
    return true;
}

/* After the opening quote. */
static bool parse_text(parser *p, char **text) {
    size_t length = 0, left = (size_t)(p->end - p->at);
    while (length < left && p->at[length] != '"') length += p->at[length] == '\\' ? 2 : 1;
    if (length >= left || !(*text = calloc(length + 1, 1))) return false;

    static const char ESCAPES[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
    char *out = *text;
    for (const char *close = p->at + length; p->at < close;) {
        if (take(p, "\\u")) {
            if (!parse_unicode_escape(p, &out)) return false;
        } else if (take(p, "\\")) {
            const char *escape = *p->at ? strchr(ESCAPES, *p->at++) : NULL;
            if (!escape) return false;
            *out++ = MEANINGS[escape - ESCAPES];
        } else if ((unsigned char)*p->at < ' ') {
            return false;
        } else {
            *out++ = *p->at++;
        }
    }
    return take(p, "\"");
}

static bool parse_number(parser *p, json *value) {
    char digits[MOST_NUMBER_CHARS + 1] = {0}, *stop;
    size_t length = 0;
    while (length < MOST_NUMBER_CHARS && p->at < p->end && *p->at && strchr("+-.0123456789eE", *p->at))
        digits[length++] = *p->at++;
    value->number = strtod_l(digits, &stop, p->locale);
    bool negative = digits[0] == '-';
    for (const char *digit = digits + negative; *digit >= '0' && *digit <= '9'; digit++)
        value->low_bits = value->low_bits * 10 + (uint64_t)(*digit - '0');
    if (negative) value->low_bits = 0 - value->low_bits;
    return length > 0 && *stop == '\0' && isfinite(value->number);
}

static int by_key(const void *one, const void *other) {
    return strcmp(((const json *)one)->key, ((const json *)other)->key);
}

/* After the opening bracket or brace. An object's members are sorted, for json_get. */
static bool parse_items(parser *p, json *parent, const char *closer, int depth) {
    if (take_token(p, closer)) return true;
    size_t capacity = 0;
    do {
        if (parent->count == capacity) {
            capacity = capacity ? 2 * capacity : 2;
            json *grown = realloc(parent->items, capacity * sizeof *grown);
            if (!grown) return false;
            parent->items = grown;
        }
        json *item = &parent->items[parent->count++];
        *item = (json){0};
        if (parent->kind == JSON_OBJECT && !(take_token(p, "\"") && parse_text(p, &item->key) && take_token(p, ":")))
            return false;
        if (!parse_value(p, item, depth + 1)) return false;
    } while (take_token(p, ","));
    if (parent->kind == JSON_OBJECT) qsort(parent->items, parent->count, sizeof *parent->items, by_key);
    return take_token(p, closer);
}

static json_kind take_opening(parser *p) {
    static const char *const OPENINGS[] = {
        [JSON_NULL] = "null", [JSON_FALSE] = "false", [JSON_TRUE] = "true",
        [JSON_TEXT] = "\"",   [JSON_LIST] = "[",      [JSON_OBJECT] = "{",
    };
    skip_space(p);
    for (size_t kind = 0; kind < TF_COUNT(OPENINGS); kind++)
        if (OPENINGS[kind] && take(p, OPENINGS[kind])) return (json_kind)kind;
    return JSON_NUMBER;
}

static bool parse_value(parser *p, json *value, int depth) {
    if (depth > MOST_DEPTH || ++p->values > MOST_VALUES) return false;
    switch (value->kind = take_opening(p)) {
        case JSON_NUMBER: return parse_number(p, value);
        case JSON_TEXT: return parse_text(p, &value->text);
        case JSON_LIST: return parse_items(p, value, "]", depth);
        case JSON_OBJECT: return parse_items(p, value, "}", depth);
        default: return true;
    }
}

tunefarm_status json_parse(tf_bytes text, json *root) {
    *root = (json){0};
    parser p = {text.data, text.data + text.size, 0, newlocale(LC_ALL_MASK, "C", NULL)};
    if (!p.locale) return tf_no_memory();
    take(&p, "\xEF\xBB\xBF");
    bool parsed = parse_value(&p, root, 0);
    skip_space(&p);
    freelocale(p.locale);
    if (parsed && p.at == p.end) return TUNEFARM_OK;
    if (p.values > MOST_VALUES) return tf_fail(TUNEFARM_BAD_ARGUMENT, "it holds more than %d values", MOST_VALUES);
    return tf_fail(TUNEFARM_BAD_ARGUMENT, "it is not valid JSON at byte %zu", (size_t)(p.at - text.data));
}

void json_free(json *root) {
    for (size_t i = 0; i < root->count; i++) json_free(&root->items[i]);
    free(root->items);
    free(root->key);
    free(root->text);
    *root = (json){0};
}

bool json_is(const json *value, json_kind kind) { return value && value->kind == kind; }

const json *json_get(const json *object, const char *key) {
    if (!key || !json_is(object, JSON_OBJECT) || !object->count) return NULL;
    return bsearch(&(json){.key = (char *)key}, object->items, object->count, sizeof *object->items, by_key);
}

size_t json_length(const json *list) { return json_is(list, JSON_LIST) ? list->count : 0; }

const json *json_at(const json *list, size_t index) { return index < json_length(list) ? &list->items[index] : NULL; }

const char *json_text(const json *value) { return value ? value->text : NULL; }

bool json_text_is(const json *value, const char *text) { return json_text(value) && strcmp(value->text, text) == 0; }

bool json_number(const json *value, double *number) {
    if (!json_is(value, JSON_NUMBER)) return false;
    *number = value->number;
    return true;
}

bool json_size(const json *value, size_t *size) {
    double number;
    if (!json_number(value, &number) || number < 0 || number > fmin(0x1p48, (double)(SIZE_MAX / 4))) return false;
    *size = (size_t)number;
    return (double)*size == number;
}
