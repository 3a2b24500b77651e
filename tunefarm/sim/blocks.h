/* Running a kernel's grid on one CPU thread. */
#ifndef SIM_BLOCKS_H
#define SIM_BLOCKS_H

#include <stdbool.h>

#include "api.h"
#include "launch.h"

enum { MAX_THREADS = 1024, WARP = 32 };

/* Fills in the launch's two callbacks. A kernel that faults gives the error that a GPU would. */
CUresult run_grid(sim_thread *kernel, sim_launch *launch, bool synchronises);

#endif
