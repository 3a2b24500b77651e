/* The executor: a loaded bundle's calls, made in order, and timed as a whole or one by one. */
#include <stdlib.h>

#include "bundle.h"
#include "library.h"
#include "stopwatch.h"

/* With `profiles`, each call is a lap of its own. */
static tunefarm_status make_calls(const tunefarm_bundle *bundle, tf_stopwatch *watch, tf_call_profile *profiles) {
    for (size_t i = 0; i < bundle->call_count; i++) {
        const tf_call *call = &bundle->calls[i];
        struct tf_tally before = tf_tally;
        if (tf_kernel_call(call->kernel, call->arguments, call->count) != TUNEFARM_OK)
            return tf_fail(TUNEFARM_RUN_FAILED, "The kernel %s failed: %s", call->name, tunefarm_error());
        if (!profiles) continue;
        TF_TRY(tf_stopwatch_lap(watch));
        profiles[i].launches = tf_tally.launches - before.launches;
        profiles[i].scratch_bytes = tf_tally.gpu_scratch_bytes - before.gpu_scratch_bytes;
    }
    return profiles ? TUNEFARM_OK : tf_stopwatch_lap(watch);
}

static tunefarm_status run(tunefarm_bundle *bundle, tf_call_profile *profiles, double *laps_ms) {
    for (size_t i = 0; i < bundle->inputs.count; i++)
        if (!bundle->inputs.items[i].is_set)
            return tf_fail(TUNEFARM_BAD_ARGUMENT, "The input \"%s\" has not been set.",
                           bundle->inputs.items[i].description.name);
    tf_stopwatch watch;
    tunefarm_status status = tf_stopwatch_start(&watch, bundle->on_gpu, profiles ? bundle->call_count : 1);
    if (status == TUNEFARM_OK) status = make_calls(bundle, &watch, profiles);
    if (status == TUNEFARM_OK) status = tf_stopwatch_read(&watch, laps_ms);
    tf_stopwatch_free(&watch);
    bundle->has_run = status == TUNEFARM_OK;
    return status;
}

tunefarm_status tunefarm_run(tunefarm_bundle *bundle, double *elapsed_ms) {
    return bundle ? run(bundle, NULL, elapsed_ms ? elapsed_ms : &(double){0}) : tf_null_argument(__func__);
}

size_t tf_bundle_call_count(const tunefarm_bundle *bundle) { return bundle->call_count; }

static int ascending(const void *one, const void *other) {
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

static double column_median(const double *column, size_t rows, size_t row_length, double *sorted) {
    for (size_t row = 0; row < rows; row++) sorted[row] = column[row * row_length];
    qsort(sorted, rows, sizeof *sorted, ascending);
    return (sorted[(rows - 1) / 2] + sorted[rows / 2]) / 2;
}

tunefarm_status tf_bundle_profile(tunefarm_bundle *bundle, size_t rounds, tf_call_profile *calls, double *whole_ms) {
    if (!rounds) return tf_fail(TUNEFARM_BAD_ARGUMENT, "A profile needs at least one round.");
    /* A row is the whole model's time and then each call's. After the rows comes room to sort a column. */
    size_t row_length = 1 + bundle->call_count;
    double *table = calloc(rounds, (row_length + 1) * sizeof *table);
    if (!table) return tf_no_memory();
    double *end = table + rounds * row_length;
    tunefarm_status status = TUNEFARM_OK;
    for (double *row = table; status == TUNEFARM_OK && row < end; row += row_length) {
        status = run(bundle, NULL, row);
        if (status == TUNEFARM_OK) status = run(bundle, calls, row + 1);
    }
    *whole_ms = column_median(table, rounds, row_length, end);
    for (size_t i = 0; i < bundle->call_count; i++) calls[i].ms = column_median(table + 1 + i, rounds, row_length, end);
    free(table);
    return status;
}
