"""The records that Python and generated code both read. Each name is the position of an int64 word."""

# The state of a program in one context: the first argument of every entry.
(
    CONTEXT,  # the address of `Context.words`
    WEIGHTS,
    POOL,
    WORKERS,  # the address of a record for each thread of a launch
    TABLE_SKIP,  # bytes before the table of boundary tensors, which lets a tuple serve as one
    TENSOR_SKIP,  # bytes before a tensor's (data, rank, sizes), which lets an array serve as one
    SHAPES,  # if not zero, the run ends early, and stores here the sizes of the results that the caller allocates
    TIMINGS,  # if not zero, the address of (nanoseconds, calls, flops, bytes) for each step
    CALLBACK,  # the address of `void callback()`, which runs a node in NumPy
    REQUEST,  # the address of the callback's words: which node, its symbols, its inputs, room for its results
    FAILURE,  # why a run gave a status that is not zero, and the two numbers for the message
    FIRST,
    SECOND,
    EXACT,  # for tests: blocks are neither rounded up nor used twice
    BLOCKS,  # the chain of all blocks of the heap
    BLOCK_COUNT,
    FLOAT_MODE,  # the caller's
    HELPERS,  # how many of the pool's threads this run holds
    STEP,  # the one being timed, and since when
    SINCE,
    FORKS,  # how often branches have run side by side
    LARGEST_REQUEST,  # for a block, in bytes, since Python last set it to zero
    FREE_LISTS,  # one for each power of two
) = range(23)
STATE_WORDS = FREE_LISTS + 64

# `Context.words`
ATTENTION, POLL, THREADS, BRANCHES = range(4)
WHERE_QUICKER, NEVER, ALWAYS = range(3)  # when branches run side by side

# Failures that any program may have. Its own follow.
STOPPED, NO_MEMORY, OWN_FAILURES = 1, 2, 3

# A block of the heap is known by the address of its data. This header lies before it.
HEADER_WORDS = 16
REFERENCES, CAPACITY, PREVIOUS, FOLLOWING, RANK, LENGTH, SIZES = range(-HEADER_WORDS, 7 - HEADER_WORDS)
HIGHEST_RANK = -SIZES
LIST = -1  # the `RANK` of a list, whose `LENGTH` counts its items; a tensor's counts bytes

WORKER_WORDS = 32

# The process's threads: a header, then a seat for each.
SEAT_WORDS = 32
SERVE, CORES, CORE_MASK, SEATS_TAKEN = range(4)
MOST_THREADS = 256
POOL_WORDS = SEAT_WORDS * (1 + MOST_THREADS)
