/* The one decoder of boxes. The C API uses it on a bundle's outputs, and `detect`, through ctypes, on any arrays. */
#ifndef TUNEFARM_BOXES_H
#define TUNEFARM_BOXES_H

#include "tunefarm.h"

/* The first image of a head's float32 output, in this process's memory. */
typedef struct {
    const float *values;
    size_t channels, rows, columns;
} tf_planes;

/* `heads_json` is graph.json's `heads`, with an output for each. The best `*count` boxes at most go into `boxes`, as
 * tunefarm_boxes defines them, and `*count` becomes their number.
 */
TUNEFARM_API tunefarm_status tf_find_boxes(const char *heads_json, const tf_planes *outputs, size_t input_width,
                                           size_t input_height, float min_score, float max_overlap,
                                           tunefarm_box *boxes, size_t *count);

#endif
