"""The text of `model.h` and of `CMakeLists.txt`."""

from __future__ import annotations

import re
from string import Template

from sporeling.aot import interface
from sporeling.aot.objects import Built
from sporeling.aot.plans import Plans
from sporeling.backends.cpu.target import Target

_HEADER = Template("""\
/* For $machine.
$ports
 */
#ifndef ${PREFIX}_H_SPORELING
#define ${PREFIX}_H_SPORELING

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef SPORELING_MAX_RANK /* These types are the same for every model. */
#define SPORELING_MAX_RANK $highest_rank

enum {
    SPORELING_OK = $OK,
    SPORELING_TOO_SMALL = $TOO_SMALL, /* Grow each buffer whose `bytes` exceed its `capacity`, and call again. */
    SPORELING_BAD_INPUT = $BAD_INPUT,
    SPORELING_RUN_FAILED = $RUN_FAILED, /* On its data, such as an index out of range. */
    SPORELING_WRONG_CPU = $WRONG_CPU,
    SPORELING_BAD_WEIGHTS = $BAD_WEIGHTS
};

/* An input or an output, as the model declares it. */
typedef struct sporeling_port {
    const char *name;
    const char *type; /* "float32", "int64", "bool", ... */
    size_t element_bytes;
    int rank;
    const int64_t *shape;          /* -1 for a free dimension */
    const char *const *dimensions; /* the name of each free one, NULL for the others */
} sporeling_port;

/* Memory of yours. You set `data` and `capacity`; the model sets `bytes` to what it needs. */
typedef struct sporeling_buffer {
    void *data;
    size_t capacity;
    size_t bytes;
} sporeling_buffer;

/* Dense and row-major. You set `rank` and `shape` of an input with free dimensions; the model sets an output's. */
typedef struct sporeling_tensor {
    void *data;
    size_t capacity;
    size_t bytes;
    int rank;
    int64_t shape[SPORELING_MAX_RANK];
} sporeling_tensor;

/* Start from zeros. Calls may overlap if each has a context and a workspace of its own. */
typedef struct sporeling_context {
    sporeling_buffer workspace; /* Any alignment. It holds nothing from call to call. */
    sporeling_buffer state;     /* The model's variables, if it has any. Fill it with zeros to begin anew. */
    sporeling_buffer weights;   /* The file model.weights, if there is one, at a multiple of 64 bytes. */
    int threads;                /* The most that a run uses, the calling one included. 0 means 1. */
    char message[$message_bytes];          /* Why the last call failed. */
} sporeling_context;
#endif

$sizes

/* NULL past the last one. */
const sporeling_port *${prefix}_input(int index);
const sporeling_port *${prefix}_output(int index);

/* From the inputs' shapes, sets `bytes` in the context's buffers and describes the outputs. It reads no tensor's data.
 * A size that depends on data is -1 in a shape, and left out of `bytes`. */
int ${prefix}_measure(sporeling_context *context, const sporeling_tensor *inputs, sporeling_tensor *outputs);

/* Computes and describes the outputs. A run that fails leaves the state as it was. */
int ${prefix}_run(sporeling_context *context, const sporeling_tensor *inputs, sporeling_tensor *outputs);

#ifdef __cplusplus
}
#endif

#endif
""")

_CMAKE = Template("""\
# In a project of your own: add_subdirectory(this-folder), then target_link_libraries(app PRIVATE sporeling_$prefix).
cmake_minimum_required(VERSION 3.13)
project(sporeling_$prefix C)

set_source_files_properties(model.o PROPERTIES EXTERNAL_OBJECT TRUE)
add_library(sporeling_$prefix STATIC model.o)
set_target_properties(sporeling_$prefix PROPERTIES LINKER_LANGUAGE C)
target_include_directories(sporeling_$prefix INTERFACE "$${CMAKE_CURRENT_SOURCE_DIR}")
$libraries
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(demo main.c)
    target_link_libraries(demo PRIVATE sporeling_$prefix)
${weights}endif()
""")


def header_text(prefix: str, plans: Plans, built: Built, target: Target) -> str:
    sides = (("input", plans.inputs), ("output", plans.outputs))
    ports = [
        f"{side} {index}: {port.name} {port.describe()}" for side, all_ in sides for index, port in enumerate(all_)
    ]
    sizes = {
        "INPUTS": len(plans.inputs),
        "OUTPUTS": len(plans.outputs),
        "WORKSPACE_BYTES": built.workspace_bytes and f"{built.workspace_bytes} /* for one thread */",
        "STATE_BYTES": built.state_bytes,
    }
    return _HEADER.substitute(
        vars(interface),
        prefix=prefix,
        PREFIX=prefix.upper(),
        machine=" with ".join(filter(None, (target.triple, ", ".join(target.needs)))),
        ports="\n".join(f" *   {_harmless(line)}" for line in ports),
        sizes="\n".join(f"#define {prefix.upper()}_{name} {size}" for name, size in sizes.items() if size is not None),
        highest_rank=interface.HIGHEST_RANK,
        message_bytes=interface.MESSAGE_BYTES,
    )


def cmake_text(prefix: str, target: Target, has_threads: bool, has_weights_file: bool) -> str:
    needs_pthreads = has_threads and target.system == "linux"
    libraries = ["m"] * (target.system != "windows") + ["Threads::Threads"] * needs_pthreads
    lines = ["find_package(Threads REQUIRED)\n"] * needs_pthreads
    lines += [f"target_link_libraries(sporeling_{prefix} INTERFACE {' '.join(libraries)})\n"] * bool(libraries)
    weights = "    configure_file(model.weights model.weights COPYONLY)\n" * has_weights_file
    return _CMAKE.substitute(prefix=prefix, libraries="".join(lines), weights=weights)


def _harmless(text: str) -> str:
    """For a comment: nothing that could end it, or join lines."""
    return re.sub(r"[^A-Za-z0-9 _.,:/()\[\]+-]", "_", text)[:200]
