/* A float16 bundle's range check: which call overflowed, and when the application is told. */
#include <stdio.h>
#include <string.h>

#include "bundle.h"
#include "library.h"

#define OVERFLOWED "left float16's range, which ends at 65,504"
#define REMEDY "Submit the model again with `--samples FOLDER` holding such pictures, or with `--precision float32`."

#if defined(__arm__)
static const bool CONVERSIONS_RAISE_FLAG = false;
#else
static const bool CONVERSIONS_RAISE_FLAG = true;
#endif

/* A call that does not say which values it writes has the whole tensor, unless it leaves some bytes untouched. */
static tunefarm_status read_span(const json *given, size_t output, const tf_tensor *tensor, tf_span *span) {
    const json *stated = json_at(json_get(given, "written"), output);
    if (!json_is(stated, JSON_OBJECT)) {
        size_t untouched_bytes = 0;
        json_size(json_get(given, "untouched_bytes"), &untouched_bytes);
        if (json_get(given, "written") || !untouched_bytes) *span = (tf_span){0, tensor->elements, tensor->elements};
        return TUNEFARM_OK;
    }
    bool whole = json_size(json_get(stated, "first"), &span->first) &&
                 json_size(json_get(stated, "count"), &span->count) && json_size(json_get(stated, "step"), &span->step);
    if (whole && span->step && span->first + span->count <= span->step && tensor->elements % span->step == 0)
        return TUNEFARM_OK;
    return tf_bad_graph("a call writes values that its output does not have");
}

static tunefarm_status find_written_halves(tf_call *call, const json *given) {
    const size_t first_output = json_length(json_get(given, "inputs"));
    for (size_t i = first_output; i < call->count; i++) {
        const tf_tensor *tensor = &call->tensors[i];
        if (strcmp(tensor->dtype, "float16") == 0)
            TF_TRY(read_span(given, i - first_output, tensor, &call->written_halves[i]));
    }
    return TUNEFARM_OK;
}

tunefarm_status tf_range_open(tunefarm_bundle *bundle) {
    if (!json_text_is(json_get(&bundle->graph, "precision"), "float16")) return TUNEFARM_OK;
    if (bundle->on_gpu) {
        TF_TRY(tf_gpu_flag_new(&bundle->range.flag));
        return tf_library_attach_flag(bundle->library, &bundle->range.flag, &bundle->stream);
    }
    bundle->range.on_cpu = true;
    for (size_t i = 0; i < bundle->call_count; i++)
        TF_TRY(find_written_halves(&bundle->calls[i], json_at(json_get(&bundle->graph, "calls"), i)));
    return TUNEFARM_OK;
}

tunefarm_status tf_range_verdict(const tunefarm_bundle *bundle) {
    const tf_call *culprit = bundle->range.culprit;
    if (!bundle->range.overflowed) return TUNEFARM_OK;
    const json *given = culprit ? json_at(json_get(&bundle->graph, "calls"), (size_t)(culprit - bundle->calls)) : NULL;
    const json *nodes = json_get(given, "nodes");
    char layers[TF_ERROR_BYTES / 4] = "the model";
    size_t used = 0;
    for (size_t i = 0; json_text(json_at(nodes, i)) && used < sizeof layers; i++) {
        const char *name = json_text(json_at(nodes, i));
        used += (size_t)snprintf(layers + used, sizeof layers - used, "%s%s", i ? " + " : "layer ", name);
    }
    return tf_fail(TUNEFARM_OVERFLOW, "A value in %s " OVERFLOWED ", so the run has no outputs. " REMEDY, layers);
}

static tunefarm_status note_overflow(tunefarm_bundle *bundle, const tf_call *culprit) {
    bundle->range.overflowed = true;
    bundle->range.culprit = culprit;
    bundle->has_run = false;
    return tf_range_verdict(bundle);
}

static bool wrote_infinity(const tf_call *call) {
    for (size_t i = 0; i < call->count; i++)
        if (call->written_halves[i].count && tf_holds_infinity(&call->tensors[i], call->written_halves[i])) return true;
    return false;
}

/* The flag alone proves nothing: float32 may overflow too, in a value that is then dropped. */
tunefarm_status tf_range_checked_call(tunefarm_bundle *bundle, const tf_call *call) {
    if (!bundle->range.on_cpu) return tf_bundle_call(bundle, call);
    const bool applications_flag = tf_take_cpu_overflow();
    tunefarm_status status = tf_bundle_call(bundle, call);
    const bool suspect = tf_take_cpu_overflow() || !CONVERSIONS_RAISE_FLAG;
    if (applications_flag) tf_raise_cpu_overflow();
    return status == TUNEFARM_OK && suspect && wrote_infinity(call) ? note_overflow(bundle, call) : status;
}

/* A started run that nobody waited for matters only if the application could read its outputs where they lie. */
tunefarm_status tf_range_begin_run(tunefarm_bundle *bundle) {
    tf_range *range = &bundle->range;
    range->overflowed = false;
    if (!range->flag.word || !bundle->under_way) return TUNEFARM_OK;
    if (!range->outputs_lent) return tf_gpu_flag_clear_later(&range->flag, &bundle->stream);
    if (!*range->flag.word) return TUNEFARM_OK;
    TF_TRY(tf_stream_wait(&bundle->stream));
    bundle->under_way = false;
    tf_gpu_flag_take(&range->flag);
    note_overflow(bundle, NULL);
    return tf_fail(TUNEFARM_OVERFLOW, "In an earlier run, a value " OVERFLOWED ", so its outputs were wrong. " REMEDY);
}

/* The flag does not say who set it, so the calls are made again, one at a time. None is found if the input is new. */
tunefarm_status tf_range_end_run(tunefarm_bundle *bundle) {
    if (!tf_gpu_flag_take(&bundle->range.flag)) return TUNEFARM_OK;
    note_overflow(bundle, NULL);
    for (const tf_call *call = bundle->calls; call < bundle->calls + bundle->call_count; call++) {
        TF_TRY(tf_stream_note_launch(&bundle->stream, tf_bundle_call(bundle, call)));
        TF_TRY(tf_stream_wait(&bundle->stream));
        if (tf_gpu_flag_take(&bundle->range.flag)) return note_overflow(bundle, call);
    }
    return tf_range_verdict(bundle);
}
