"""The text of `main.c`. It learns all about the model through the C interface, so only the prefix varies."""

from __future__ import annotations

_TEXT = r"""/* Runs the model on files of raw elements:  demo [OPTION...] INPUT... OUTPUT... */
#define _DEFAULT_SOURCE
#define _CRT_SECURE_NO_WARNINGS
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#if defined(__unix__) || defined(__APPLE__)
#define HAS_POSIX
#include <sys/mman.h>
#endif

#include "model.h"

static sporeling_context context;
static sporeling_tensor inputs[@PREFIX@_INPUTS + 1], outputs[@PREFIX@_OUTPUTS + 1];

static void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    exit(1);
}

static void show(FILE *file, const char *side, const sporeling_port *port, const int64_t *shape, int rank) {
    fprintf(file, "%-7s %s: %s[", side, port->name, port->type);
    for (int axis = 0; axis < rank; axis++) {
        if (axis) fputs(", ", file);
        if (shape[axis] < 0) fputs(port->dimensions[axis], file);
        else fprintf(file, "%lld", (long long)shape[axis]);
    }
    fputs("]\n", file);
}

static int usage(FILE *file) {
    const sporeling_port *port;
    fputs("usage: demo [OPTION...] INPUT... OUTPUT...    (a file of raw elements for each of these)\n", file);
    for (int i = 0; (port = @prefix@_input(i)); i++) show(file, "input", port, port->shape, port->rank);
    for (int i = 0; (port = @prefix@_output(i)); i++) show(file, "output", port, port->shape, port->rank);
    fputs("--shape INPUT=1,3,224,224 or DIMENSION=128   where the sizes of the files leave it open\n"
          "--threads N      1 by default\n"
          "--runs N         run N times, and show the median time\n"
          "--weights FILE   if they are separate; by default model.weights, beside this program or here\n", file);
    return file == stdout ? 0 : 2;
}

/* Zero-filled. Huge pages make a large workspace quicker. */
static void *allocate(size_t bytes) {
    char *data = (char *)calloc(bytes ? bytes : 1, 1);
    if (!data) fail("no memory for %llu bytes", (unsigned long long)bytes);
#ifdef MADV_HUGEPAGE
    size_t skipped = -(uintptr_t)data % (2 << 20);
    if (bytes > skipped) madvise(data + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
    return data;
}

static void grow(void **data, size_t *capacity, size_t bytes, size_t kept) {
    if (bytes <= *capacity) return;
    void *larger = allocate(bytes);
    if (kept) memcpy(larger, *data, kept);
    free(*data);
    *data = larger;
    *capacity = bytes;
}

static void read_file(const char *path, void **data, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    size_t capacity = 0, count;
    if (!file) fail("cannot read %s", path);
    do {
        if (*bytes == capacity) grow(data, &capacity, 2 * capacity + 4096, capacity);
        *bytes += count = fread((char *)*data + *bytes, 1, capacity - *bytes, file);
    } while (count);
    if (ferror(file)) fail("cannot read %s", path);
    fclose(file);
}

static void write_file(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || (bytes && fwrite(data, 1, bytes, file) != bytes) || fclose(file)) fail("cannot write %s", path);
}

static void load_weights(const char *path, const char *program) {
    size_t bytes = context.weights.bytes, length = strlen(program);
    while (length && !strchr("/\\", program[length - 1])) length--;
    char *beside = strcat((char *)memcpy(allocate(length + 16), program, length), "model.weights");
    FILE *file = fopen(path ? path : beside, "rb");
    free(beside);
    if (!file && !path) file = fopen(path = "model.weights", "rb");
    if (!file) fail("cannot read %s", path);
#ifdef HAS_POSIX
    long size = fseek(file, 0, SEEK_END) ? 0 : ftell(file);
    context.weights.capacity = size < 0 ? 0 : (size_t)size;
    context.weights.data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    if (context.weights.data == MAP_FAILED) fail("cannot map the weights");
#else
    char *room = (char *)allocate(bytes + 64);
    context.weights.data = room + -(uintptr_t)room % 64;
    context.weights.capacity = fread(context.weights.data, 1, bytes, file);
#endif
    fclose(file);
}

/* Free dimensions. In `inputs`, those that are not known yet are -1. */

static int set_dimension(const char *name, size_t length, int64_t size) {
    int found = 0;
    for (int i = 0; i < @PREFIX@_INPUTS; i++)
        for (int axis = 0; axis < inputs[i].rank; axis++) {
            const char *own = @prefix@_input(i)->dimensions[axis];
            if (!own || strlen(own) != length || strncmp(own, name, length)) continue;
            if (inputs[i].shape[axis] < 0) inputs[i].shape[axis] = size;
            found = 1;
        }
    return found;
}

static void apply_shape(const char *option) {
    const char *sign = strrchr(option, '='), *text = sign ? sign + 1 : option;
    size_t length = sign ? (size_t)(sign - option) : 0;
    int64_t shape[SPORELING_MAX_RANK];
    int rank = 0;
    for (char *end; *text; text = end + (*end != 0)) {
        long long size = strtoll(text, &end, 10);
        if (end == text || size < 0 || !strchr(",x", *end) || rank == SPORELING_MAX_RANK)
            fail("--shape takes INPUT=1,3,224,224 or DIMENSION=128, got %s", option);
        shape[rank++] = size;
    }
    if (rank == 1 && set_dimension(option, length, shape[0])) return;
    for (int i = 0; i < @PREFIX@_INPUTS; i++) {
        const sporeling_port *port = @prefix@_input(i);
        if (sign ? strlen(port->name) != length || strncmp(port->name, option, length) : @PREFIX@_INPUTS > 1) continue;
        if (rank != port->rank) fail("--shape %s: the input has rank %d", option, port->rank);
        for (int axis = 0; axis < rank; axis++) {
            const char *name = port->dimensions[axis];
            inputs[i].shape[axis] = shape[axis];
            if (name) set_dimension(name, strlen(name), shape[axis]);
        }
        return;
    }
    fail("--shape %s: no input or free dimension has that name", option);
}

/* With `size` for each dimension that is not known. A double cannot overflow, and is exact for any real file. */
static double bytes_of(int i, int64_t size) {
    double bytes = (double)@prefix@_input(i)->element_bytes;
    for (int axis = 0; axis < inputs[i].rank; axis++)
        bytes *= (double)(inputs[i].shape[axis] < 0 ? size : inputs[i].shape[axis]);
    return bytes;
}

/* If one dimension of an input is open, the length of its file decides it. */
static int deduce(int i) {
    const char *name = NULL;
    int64_t low = 0, high = (int64_t)inputs[i].capacity;
    for (int axis = 0; axis < inputs[i].rank; axis++) {
        if (inputs[i].shape[axis] >= 0) continue;
        if (name && strcmp(name, @prefix@_input(i)->dimensions[axis])) return 0;
        name = @prefix@_input(i)->dimensions[axis];
    }
    if (!name || bytes_of(i, 1) == 0) return 0;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (bytes_of(i, middle) < (double)inputs[i].capacity) low = middle + 1;
        else high = middle;
    }
    return set_dimension(name, strlen(name), low);
}

/* The batch of an input that is still open: a dimension of that name, or else the first axis. */
static int assume_a_batch_of_one(int i) {
    const char *const *names = @prefix@_input(i)->dimensions;
    int batch = 0;
    for (int axis = inputs[i].rank - 1; axis >= 0; axis--)
        if (names[axis] && (strstr(names[axis], "batch") || strstr(names[axis], "Batch"))) batch = axis;
    return inputs[i].rank && inputs[i].shape[batch] < 0 && set_dimension(names[batch], strlen(names[batch]), 1);
}

static int any_input(int (*step)(int)) {
    for (int i = 0; i < @PREFIX@_INPUTS; i++)
        if (step(i)) return 1;
    return 0;
}

static void settle_shapes(char **paths) {
    while (any_input(deduce) || any_input(assume_a_batch_of_one)) continue;
    for (int i = 0; i < @PREFIX@_INPUTS; i++) {
        const sporeling_port *port = @prefix@_input(i);
        show(stdout, "input", port, inputs[i].shape, inputs[i].rank);
        fflush(stdout);
        for (int axis = 0; axis < port->rank; axis++)
            if (inputs[i].shape[axis] < 0)
                fail("the size of %s leaves %s open: give the shape of '%s' with --shape", paths[i],
                     port->dimensions[axis], port->name);
        if (bytes_of(i, 0) != (double)inputs[i].capacity)
            fail("%s has %llu bytes, expected %.0f for input '%s'", paths[i], (unsigned long long)inputs[i].capacity,
                 bytes_of(i, 0), port->name);
    }
}

static double seconds(void) {
#ifdef HAS_POSIX
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
#else
    return (double)clock() / CLOCKS_PER_SEC;
#endif
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int count(const char *option, const char *text) {
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > 100000000) fail("%s takes a positive number, got %s", option, text);
    return (int)number;
}

/* The model says what it needs. Only where sizes depend on data can that take more than a second call. */
static void run(void) {
    int status;
    while ((status = @prefix@_run(&context, inputs, outputs)) == SPORELING_TOO_SMALL) {
        grow(&context.workspace.data, &context.workspace.capacity, context.workspace.bytes, 0);
        grow(&context.state.data, &context.state.capacity, context.state.bytes, context.state.capacity);
        for (int i = 0; i < @PREFIX@_OUTPUTS; i++) grow(&outputs[i].data, &outputs[i].capacity, outputs[i].bytes, 0);
    }
    if (status != SPORELING_OK) fail("%s", context.message);
}

int main(int argc, char **argv) {
    const char *program = argv[0], *weights = NULL;
    int files = 0, runs = 1;
    for (int i = 0; i < @PREFIX@_INPUTS; i++) {
        inputs[i].rank = @prefix@_input(i)->rank;
        memcpy(inputs[i].shape, @prefix@_input(i)->shape, sizeof(int64_t) * (size_t)inputs[i].rank);
    }
    for (int i = 1; i < argc; i++) {
        char *word = argv[i];
        if (!strcmp(word, "--help") || !strcmp(word, "-h")) return usage(stdout);
        else if (strncmp(word, "--", 2)) argv[files++] = word;
        else if (++i == argc) return usage(stderr);
        else if (!strcmp(word, "--shape")) apply_shape(argv[i]);
        else if (!strcmp(word, "--threads")) context.threads = count(word, argv[i]);
        else if (!strcmp(word, "--runs")) runs = count(word, argv[i]);
        else if (!strcmp(word, "--weights")) weights = argv[i];
        else return usage(stderr);
    }
    if (files != @PREFIX@_INPUTS + @PREFIX@_OUTPUTS) return usage(stderr);

    for (int i = 0; i < @PREFIX@_INPUTS; i++) read_file(argv[i], &inputs[i].data, &inputs[i].capacity);
    settle_shapes(argv);
    @prefix@_measure(&context, inputs, outputs); /* The run will tell of any fault. */
    if (context.weights.bytes) load_weights(weights, program);

    double *times = (double *)allocate(sizeof(double) * (size_t)runs);
    for (int turn = 0; turn < runs; turn++) {
        double start = seconds();
        run();
        times[turn] = seconds() - start;
    }
    for (int i = 0; i < @PREFIX@_OUTPUTS; i++) {
        write_file(argv[@PREFIX@_INPUTS + i], outputs[i].data, outputs[i].bytes);
        show(stdout, "output", @prefix@_output(i), outputs[i].shape, outputs[i].rank);
    }
    qsort(times, (size_t)runs, sizeof(double), by_size);
    if (runs > 1) printf("median  %.4f ms\n", 1e3 * times[runs / 2]);
    free(times);
    return 0;
}
"""


def demo_text(prefix: str) -> str:
    return _TEXT.replace("@prefix@", prefix).replace("@PREFIX@", prefix.upper())
