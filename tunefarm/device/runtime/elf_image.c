#include "elf_image.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

static bool read_at(tf_bytes image, uint64_t offset, void *out, size_t bytes) {
    if (offset > image.size || bytes > image.size - offset) return false;
    memcpy(out, image.data + offset, bytes);
    return true;
}

static bool read_header(tf_bytes image, ElfW(Ehdr) *header) {
    return read_at(image, 0, header, sizeof *header) && memcmp(header->e_ident, ELFMAG, SELFMAG) == 0;
}

static bool read_section(tf_bytes image, size_t index, ElfW(Shdr) *section) {
    ElfW(Ehdr) header;
    return read_header(image, &header) && index < header.e_shnum &&
           read_at(image, header.e_shoff + index * sizeof *section, section, sizeof *section);
}

static const char *machine_name(uint16_t machine) {
    return machine == EM_AARCH64 ? "aarch64" : machine == EM_X86_64 ? "x86_64" : machine == EM_ARM ? "arm" : "unknown";
}

const char *tf_this_machine(void) { return machine_name(__ehdr_start.e_machine); }

const char *tf_foreign_machine(tf_bytes image) {
    ElfW(Ehdr) header;
    return read_header(image, &header) && header.e_machine != __ehdr_start.e_machine ? machine_name(header.e_machine)
                                                                                    : NULL;
}

/* The loader maps what the headers promise, and dies of a bus error where the file ends sooner. */
static bool is_whole(tf_bytes image) {
    ElfW(Ehdr) header;
    ElfW(Shdr) last;
    return read_header(image, &header) && read_section(image, (size_t)header.e_shnum - 1, &last);
}

/* The relocations through which an image reaches one imported function. */
typedef struct {
    tf_bytes image;
    const char *name;
    size_t section, entry;
    uint64_t slot_address, symbol_offset;
    ElfW(Sym) symbol;
} use_finder;

static bool is_named(use_finder *finder, const ElfW(Shdr) *symbols, size_t index) {
    ElfW(Shdr) strings;
    char name[64];
    size_t bytes = strlen(finder->name) + 1;
    finder->symbol_offset = symbols->sh_offset + index * sizeof finder->symbol;
    return read_at(finder->image, finder->symbol_offset, &finder->symbol, sizeof finder->symbol) &&
           read_section(finder->image, symbols->sh_link, &strings) && bytes <= sizeof name &&
           read_at(finder->image, strings.sh_offset + finder->symbol.st_name, name, bytes) &&
           memcmp(name, finder->name, bytes) == 0;
}

static bool next_use(use_finder *finder) {
    ElfW(Shdr) table, symbols;
    ElfW(Rel) use; /* also the start of a Rela */
    for (; read_section(finder->image, finder->section, &table); finder->section++, finder->entry = 0) {
        size_t step = table.sh_type == SHT_RELA ? sizeof(ElfW(Rela)) : sizeof use;
        if (table.sh_type != SHT_RELA && table.sh_type != SHT_REL) continue;
        if (!read_section(finder->image, table.sh_link, &symbols) || symbols.sh_type != SHT_DYNSYM) continue;
        while (finder->entry < table.sh_size / step &&
               read_at(finder->image, table.sh_offset + finder->entry++ * step, &use, sizeof use)) {
            finder->slot_address = use.r_offset;
            if (is_named(finder, &symbols, _ElfW(ELF, __ELF_NATIVE_CLASS, R_SYM)(use.r_info))) return true;
        }
    }
    return false;
}

/* The loader then accepts that nothing in the process defines it. */
static bool make_weak(int descriptor, tf_bytes image, const char *name) {
    use_finder finder = {.image = image, .name = name};
    if (!next_use(&finder)) return true;
    finder.symbol.st_info = ELF64_ST_INFO(STB_WEAK, ELF64_ST_TYPE(finder.symbol.st_info));
    return pwrite(descriptor, &finder.symbol, sizeof finder.symbol, (off_t)finder.symbol_offset) > 0;
}

static bool bind_import(void *handle, tf_bytes image, tf_symbol import) {
    struct link_map *loaded;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &loaded) != 0) return false;
    const uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (use_finder finder = {.image = image, .name = import.name}; next_use(&finder);) {
        uintptr_t slot = loaded->l_addr + (uintptr_t)finder.slot_address;
        if (mprotect((void *)(slot - slot % page_bytes), page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
        *(void **)slot = import.address;
    }
    return true;
}

/* The descriptor stays open, as the loader tells libraries apart by their paths. */
tunefarm_status tf_shared_object_open(tf_shared_object *object, tf_bytes image, const tf_symbol *imports,
                                      size_t count) {
    *object = (tf_shared_object){.descriptor = -1};
    const char *foreign = tf_foreign_machine(image);
    if (foreign)
        return tf_fail(TUNEFARM_WRONG_MACHINE, "The library needs an %s CPU, and this machine's is %s.", foreign,
                       tf_this_machine());
    if (!is_whole(image)) return tf_fail(TUNEFARM_BAD_BUNDLE, "The library is cut short, or is no shared library.");

    object->descriptor = memfd_create("tunefarm-library", MFD_CLOEXEC);
    bool ready = object->descriptor >= 0 && tf_write_all(object->descriptor, image.data, image.size);
    for (size_t i = 0; ready && i < count; i++) ready = make_weak(object->descriptor, image, imports[i].name);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", object->descriptor);
    if (ready && !(object->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
        return tf_fail(TUNEFARM_BAD_BUNDLE, "The library cannot be loaded: %s.", dlerror());
    for (size_t i = 0; ready && i < count; i++) ready = bind_import(object->handle, image, imports[i]);
    if (ready) return TUNEFARM_OK;
    return tf_fail(TUNEFARM_NO_MEMORY, "The library cannot be placed in memory: %s.", strerror(errno));
}

void tf_shared_object_close(tf_shared_object *object) {
    if (object->handle) dlclose(object->handle);
    if (object->descriptor >= 0) close(object->descriptor);
}

tf_bytes tf_shared_object_constant(const tf_shared_object *object, const char *name) {
    const char *data = dlsym(object->handle, name);
    Dl_info place;
    const ElfW(Sym) *symbol = NULL;
    if (!data || !dladdr1(data, &place, (void **)&symbol, RTLD_DL_SYMENT) || !symbol) return (tf_bytes){0};
    return (tf_bytes){data, symbol->st_size};
}
