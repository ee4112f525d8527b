/* The shared-memory all-reduce of shared.py, at the speed of the memory.
 *
 * shared.py explains the slots and the rounds, and owns everything that need not be fast:
 * unusual arrays, long waits and errors.
 */

#include <Python.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "kernels.h"

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
#else
#define RELAX()
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum {
    CACHE_LINE = 64,
    SPINS = 1000,             /* Tens of microseconds, where every rank has a core. */
    YIELDS = 2000,            /* About a millisecond; then Python takes over the wait. */
    GIL_BYTES = 16 << 10,     /* Smaller calls are over sooner than the GIL changes hands. */
    DIRECT_BYTES = 8 << 10,   /* Up to here one round beats the smaller traffic of two. */
};

typedef struct {
    _Atomic uint64_t round;
    uint64_t digest;
    char small[CACHE_LINE - 2 * sizeof(uint64_t)]; /* Arrives in the same line as `round`. */
    char large[];
} Slot;

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    int rank, size, spins;
    size_t slot_bytes;
    PyObject *wait;      /* wait(round) returns when every rank has posted it, or raises. */
    PyObject *recipes;   /* recipes[op][dtype] is (digest without the shape, kernel's index). */
    PyObject *ndarray, *empty_like, *dtype_attribute;
} Board;

typedef enum { FAILED = -1, DISAGREED, AGREED } Outcome;

typedef struct {
    Board *board;
    const Kernel *kernel;
    uint64_t digest, round;
    PyThreadState *thread; /* Set while the GIL is released. */
} Call;

/* Rounds */

static Slot *slot(const Board *board, int rank, uint64_t round) {
    return (Slot *)((char *)board->memory.buf + (2 * (size_t)rank + round % 2) * board->slot_bytes);
}

static char *payload(const Call *call, int rank, uint64_t round, size_t bytes) {
    Slot *posted = slot(call->board, rank, round);
    return bytes <= sizeof posted->small ? posted->small : posted->large;
}

static void release_gil(Call *call) {
    if (!call->thread)
        call->thread = PyEval_SaveThread();
}

static void take_gil(Call *call) {
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    call->thread = NULL;
}

static bool wait_in_python(Call *call) {
    take_gil(call);
    PyObject *result = PyObject_CallFunction(call->board->wait, "K", (unsigned long long)call->round);
    if (!result)
        return false;
    Py_DECREF(result);
    release_gil(call);
    return true;
}

/* Posts the next round, whose payload is in place, and waits for everyone else's. */
static Outcome meet(Call *call) {
    const Board *board = call->board;
    Slot *mine = slot(board, board->rank, ++call->round);
    mine->digest = call->digest;
    atomic_store_explicit(&mine->round, call->round, memory_order_release);

    Outcome outcome = AGREED;
    for (int rank = 0, tries = 0; rank < board->size; rank++) {
        Slot *theirs = slot(board, rank, call->round);
        while (atomic_load_explicit(&theirs->round, memory_order_acquire) != call->round) {
            if (++tries <= board->spins) {
                RELAX();
            } else if (tries <= board->spins + YIELDS) {
                release_gil(call);
                sched_yield();
            } else if (!wait_in_python(call)) {
                return FAILED;
            }
        }
        if (theirs->digest != call->digest)
            outcome = DISAGREED;
    }
    return outcome;
}

/* Algorithms. Both combine in rank order, so every rank gets the same bits. */

/* Combines `bytes` at `offset` in the ranks' payloads of `posted` bytes; ours is at `own`. */
static void fold(const Call *call, char *out, const char *own, size_t posted, size_t offset,
                 size_t bytes) {
    const Board *board = call->board;
    const char *so_far = NULL;
    for (int rank = 0; rank < board->size; rank++) {
        const char *next =
            rank == board->rank ? own : payload(call, rank, call->round, posted) + offset;
        if (so_far)
            call->kernel->combine(out, so_far, next, bytes);
        so_far = so_far ? out : next;
    }
    if (call->kernel->divide)
        call->kernel->divide(out, board->size, bytes);
}

/* One round: every rank posts all of its chunk, and reduces all of everyone's. */
static Outcome reduce_directly(Call *call, const char *x, char *out, size_t bytes) {
    char *mine = payload(call, call->board->rank, call->round + 1, bytes);
    memcpy(mine, x, bytes);
    Outcome outcome = meet(call);
    if (outcome == AGREED)
        fold(call, out, mine, bytes, 0, bytes);
    return outcome;
}

/* Two rounds: every rank reduces one piece of the chunk, and posts it for the others. */
static Outcome reduce_in_pieces(Call *call, const char *x, char *out, size_t bytes) {
    const Board *board = call->board;
    size_t lines = (bytes + CACHE_LINE - 1) / CACHE_LINE;
    size_t piece = (lines + board->size - 1) / board->size * CACHE_LINE;
    size_t start = MIN(board->rank * piece, bytes), stop = MIN(start + piece, bytes);

    char *mine = payload(call, board->rank, call->round + 1, bytes);
    memcpy(mine, x, start);
    memcpy(mine + stop, x + stop, bytes - stop);
    Outcome outcome = meet(call);
    if (outcome != AGREED)
        return outcome;

    char *reduced = payload(call, board->rank, call->round + 1, bytes) + start;
    fold(call, reduced, x + start, bytes, start, stop - start);
    memcpy(out + start, reduced, stop - start);
    if ((outcome = meet(call)) != AGREED)
        return outcome;

    for (int rank = 0; rank < board->size && rank * piece < bytes; rank++) {
        size_t offset = rank * piece;
        if (rank != board->rank)
            memcpy(out + offset, payload(call, rank, call->round, bytes) + offset,
                   MIN(piece, bytes - offset));
    }
    return AGREED;
}

static Outcome reduce(Board *board, uint64_t digest, const Kernel *kernel, const char *x, char *out,
                      size_t bytes) {
    uint64_t even = slot(board, board->rank, 0)->round, odd = slot(board, board->rank, 1)->round;
    Call call = {board, kernel, digest, even > odd ? even : odd, NULL};
    size_t capacity = board->slot_bytes - sizeof(Slot), done = 0;
    bool direct = board->size == 2 || bytes <= DIRECT_BYTES;
    if (bytes > GIL_BYTES)
        release_gil(&call);
    Outcome outcome;
    do {
        size_t chunk = MIN(capacity, bytes - done);
        outcome = (direct ? reduce_directly : reduce_in_pieces)(&call, x + done, out + done, chunk);
        done += chunk;
    } while (outcome == AGREED && done < bytes);
    take_gil(&call);
    return outcome;
}

/* Arguments */

/* `Signature.digest` does the same. */
static uint64_t fold_shape(uint64_t digest, const Py_buffer *array) {
    for (int axis = 0; axis < array->ndim; axis++) {
        digest = (digest + (uint64_t)array->shape[axis] + 1) * 0x9E3779B97F4A7C15u;
        digest ^= digest >> 32;
    }
    return digest;
}

static bool suit(const Py_buffer *x, const Py_buffer *out, const Kernel *kernel) {
    uintptr_t from = (uintptr_t)x->buf, to = (uintptr_t)out->buf, bytes = (uintptr_t)x->len;
    bool aligned = !bytes || !((from | to) & (kernel->itemsize - 1));
    if (x->ndim != out->ndim || x->len != out->len || !aligned)
        return false;
    for (int axis = 0; axis < x->ndim; axis++)
        if (x->shape[axis] != out->shape[axis])
            return false;
    return from == to || from + bytes <= to || to + bytes <= from;
}

/* Returns `out`; False if the ranks disagree; None, with nothing done, if the arrays are not
 * contiguous, aligned, alike and either the same or apart. */
static PyObject *reduce_arrays(Board *board, PyObject *digest_object, bool add_shape,
                               PyObject *kernel_index, PyObject *x, PyObject *out) {
    uint64_t digest = PyLong_AsUnsignedLongLongMask(digest_object);
    const Kernel *kernel = &KERNELS[PyLong_AsSize_t(kernel_index) % KERNEL_COUNT];
    PyObject *result = Py_None;
    Py_buffer from = {0}, to = {0};
    if (PyObject_GetBuffer(out, &to, PyBUF_ND | PyBUF_WRITABLE) < 0 ||
        (x != out && PyObject_GetBuffer(x, &from, PyBUF_ND) < 0)) {
        PyErr_Clear();
    } else if (suit(x == out ? &to : &from, &to, kernel)) {
        Outcome outcome = reduce(board, add_shape ? fold_shape(digest, &to) : digest, kernel,
                                 x == out ? to.buf : from.buf, to.buf, (size_t)to.len);
        result = outcome == AGREED ? out : outcome == DISAGREED ? Py_False : NULL;
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return Py_XNewRef(result);
}

/* The borrowed recipe for a plain NumPy array, or NULL. */
static PyObject *recipe_for(const Board *board, PyObject *by_dtype, PyObject *array) {
    if ((PyObject *)Py_TYPE(array) != board->ndarray)
        return NULL;
    PyObject *dtype = PyObject_GetAttr(array, board->dtype_attribute);
    PyObject *recipe = dtype ? PyDict_GetItem(by_dtype, dtype) : NULL;
    Py_XDECREF(dtype);
    return recipe;
}

static bool count_is(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    return given == expected;
}

static PyObject *board_all_reduce(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!count_is(count, 3))
        return NULL;
    Board *board = (Board *)self;
    PyObject *x = args[0], *op = args[1], *out = args[2];
    PyObject *by_dtype = PyDict_GetItem(board->recipes, op);
    PyObject *recipe = by_dtype ? recipe_for(board, by_dtype, x) : NULL;
    if (!recipe || (out != Py_None && out != x && recipe_for(board, by_dtype, out) != recipe))
        Py_RETURN_NONE;
    out = out == Py_None ? PyObject_CallFunctionObjArgs(board->empty_like, x, NULL) : Py_NewRef(out);
    if (!out)
        return NULL;
    PyObject *result = reduce_arrays(board, PyTuple_GetItem(recipe, 0), true,
                                     PyTuple_GetItem(recipe, 1), x, out);
    Py_DECREF(out);
    return result;
}

static PyObject *board_reduce(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!count_is(count, 4))
        return NULL;
    return reduce_arrays((Board *)self, args[0], false, args[1], args[2], args[3]);
}

/* The type and the module */

static int board_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Board *)self)->wait);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static void board_dealloc(PyObject *self) {
    Board *board = (Board *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    PyBuffer_Release(&board->memory);
    Py_XDECREF(board->wait);
    Py_XDECREF(board->recipes);
    Py_XDECREF(board->ndarray);
    Py_XDECREF(board->empty_like);
    Py_XDECREF(board->dtype_attribute);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyObject *board_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Board *board = (Board *)PyType_GenericAlloc(type, 0);
    PyObject *wait, *recipes, *numpy = NULL;
    int spin;
    bool made = board &&
                PyArg_ParseTuple(args, "w*iipOO!", &board->memory, &board->rank, &board->size,
                                 &spin, &wait, &PyDict_Type, &recipes) &&
                (numpy = PyImport_ImportModule("numpy")) &&
                (board->ndarray = PyObject_GetAttrString(numpy, "ndarray")) &&
                (board->empty_like = PyObject_GetAttrString(numpy, "empty_like")) &&
                (board->dtype_attribute = PyUnicode_InternFromString("dtype"));
    Py_XDECREF(numpy);
    if (!made) {
        Py_XDECREF((PyObject *)board);
        return NULL;
    }
    board->wait = Py_NewRef(wait);
    board->recipes = Py_NewRef(recipes);
    board->spins = spin ? SPINS : 0;
    board->slot_bytes = (size_t)board->memory.len / (2 * (size_t)board->size);
    return (PyObject *)board;
}

static PyMethodDef board_methods[] = {
    {"all_reduce", (PyCFunction)(void (*)(void))board_all_reduce, METH_FASTCALL, NULL},
    {"reduce", (PyCFunction)(void (*)(void))board_reduce, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec board_spec = {
    .name = "hetps._collectives._native.Board",
    .basicsize = sizeof(Board),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, board_new},
                             {Py_tp_dealloc, board_dealloc},
                             {Py_tp_traverse, board_traverse},
                             {Py_tp_methods, board_methods},
                             {0, NULL}},
};

static PyObject *list_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *names = PyList_New(KERNEL_COUNT);
    for (size_t index = 0; names && index < KERNEL_COUNT; index++) {
        PyObject *name = Py_BuildValue("ss", KERNELS[index].op, KERNELS[index].dtype);
        if (!name || PyList_SetItem(names, (Py_ssize_t)index, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

static struct PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "hetps._collectives._native",
    .m_methods = (PyMethodDef[]){{"kernels", list_kernels, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}},
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&module_definition);
    PyObject *type = module ? PyType_FromSpec(&board_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Board", type) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
