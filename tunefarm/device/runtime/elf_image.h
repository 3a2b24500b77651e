/* Loading a shared library from memory, with functions of our choice in place of some that it imports. */
#ifndef TUNEFARM_ELF_IMAGE_H
#define TUNEFARM_ELF_IMAGE_H

#include "support.h"

typedef struct {
    const char *name;
    void *address;
} tf_symbol;

typedef struct {
    int descriptor;
    void *handle;
} tf_shared_object;

/* The copy is private: it shares no variable with any other load of the same file. Close it also after a failure. */
tunefarm_status tf_shared_object_open(tf_shared_object *object, tf_bytes image, const tf_symbol *imports, size_t count);
void tf_shared_object_close(tf_shared_object *object);

/* An exported constant. Its data is NULL if there is none. */
tf_bytes tf_shared_object_constant(const tf_shared_object *object, const char *name);

/* NULL if the image is for this CPU, else the name of its own. */
const char *tf_foreign_machine(tf_bytes image);
const char *tf_this_machine(void);

#endif
