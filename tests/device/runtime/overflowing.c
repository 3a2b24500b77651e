/* `overflowing BUNDLE` prints a float16 bundle's statuses, on an input that overflows and one that fits. */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>

#include "tunefarm.h"

static tunefarm_bundle *bundle;
static float values[1 << 16];

static void give(float value) {
    const tunefarm_port *port = tunefarm_input(bundle, 0);
    for (size_t i = 0; i < port->bytes / sizeof *values; i++) values[i] = value;
    if (tunefarm_set_input(bundle, port->name, values, port->bytes)) abort();
}

static void show(const char *step, tunefarm_status status) {
    printf("%s: %d %s\n", step, status, status ? tunefarm_error() : "");
}

static tunefarm_status read_output(void) {
    const tunefarm_port *port = tunefarm_output(bundle, 0);
    return tunefarm_get_output(bundle, port->name, values, port->bytes);
}

int main(int argc, char **argv) {
    const float too_large = 3e4f;
    if (tunefarm_load(argv[argc - 1], &bundle)) return puts(tunefarm_error());
    give(too_large);
    show("run", tunefarm_run(bundle, NULL));
    show("output", read_output());
    show("classes", tunefarm_classes(bundle, 1, &(const tunefarm_class *){NULL}, &(size_t){0}));

    give(1);
    feraiseexcept(FE_OVERFLOW);
    show("next run", tunefarm_run(bundle, NULL) || read_output() || !fetestexcept(FE_OVERFLOW));

    give(too_large);
    show("start", tunefarm_start(bundle));
    show("started output", read_output());

    tunefarm_start(bundle);
    give(1);
    show("after an unread run", tunefarm_start(bundle) || read_output());

    tunefarm_memory(bundle, tunefarm_output(bundle, 0), &(void *){NULL});
    give(too_large);
    tunefarm_start(bundle);
    show("wait", tunefarm_wait(bundle));
    tunefarm_start(bundle);
    give(1);
    show("after a run that was read in place", tunefarm_start(bundle));
    show("last", tunefarm_start(bundle) || tunefarm_wait(bundle));
    tunefarm_free(bundle);
}
