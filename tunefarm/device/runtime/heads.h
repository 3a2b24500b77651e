/* What each kind of head means: from a raw output to candidate boxes, before NMS. */
#ifndef TUNEFARM_HEADS_H
#define TUNEFARM_HEADS_H

#include "json.h"

/* The first picture's part of an output, in this process's memory. `shape` leaves out the batch, and is filled up
 * with ones.
 */
typedef struct {
    const void *values;
    size_t shape[3];
    bool is_half; /* float16, and not float32 */
} tf_output;

static inline size_t tf_output_size(const tf_output *output) {
    return output->shape[0] * output->shape[1] * output->shape[2];
}

/* Memory that is kept from frame to frame. */
typedef struct {
    void *data;
    size_t bytes;
} tf_buffer;

/* Makes it at least so large, and keeps what it held. */
tunefarm_status tf_buffer_reserve(tf_buffer *buffer, size_t bytes);

typedef struct tf_candidate {
    tunefarm_box box;
    const float *extras; /* its mask's weights and then its keypoints, in the output */
    const struct tf_candidate *better; /* for NMS */
} tf_candidate;

typedef struct {
    size_t input_width, input_height;
    float min_score;
    size_t extra_count; /* of values that follow a box's classes */
    size_t extra_step;  /* between those values; set by the head */
    tf_buffer candidates, best_scores;
    size_t count;
} tf_search;

/* Adds the boxes of a float32 output that score above `min_score`. `head` is as in graph.json. */
tunefarm_status tf_add_candidates(tf_search *search, const json *head, const tf_output *output);

tunefarm_status tf_head_misfit(void);
tunefarm_status tf_not_a_number(void);

#endif
