/* The shared-memory collectives of backends/shared_memory.py, at the speed of the memory.
 *
 * This file turns Python's arguments into routes. Python keeps all that need not be fast:
 * unusual arrays, uneven lengths, long waits and errors.
 */

#define PY_SSIZE_T_CLEAN
#include "algorithms.h"

/* Only to read an array's fields: the buffer protocol costs as much as a small collective. */
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

/* The fields of a NumPy array. */
typedef struct {
    char *data;
    const Py_ssize_t *shape;
    int ndim;
    size_t bytes;
} View;

/* Fills `view`. False unless the array is aligned, contiguous, and has these further flags. */
static bool look_at(PyObject *object, int flags, size_t itemsize, View *view) {
    PyArrayObject *array = (PyArrayObject *)object;
    *view = (View){PyArray_BYTES(array), PyArray_DIMS(array), PyArray_NDIM(array), itemsize};
    for (int axis = 0; axis < view->ndim; axis++)
        view->bytes *= (size_t)view->shape[axis];
    return PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO | flags);
}

/* A call in which all ranks have arrays of one shape, which divide evenly where they are cut. */
typedef struct {
    Kind kind;
    int root, ndim;
    bool gives, gets;        /* Whether this rank's x and out take part. */
    bool cuts_x, joins_out;  /* Whether x has a piece for each rank, and out one from each. */
    const Py_ssize_t *shape; /* Of x, but for its first axis. */
    Py_ssize_t x_rows, out_rows;
    size_t piece;            /* The bytes on each route. */
} Regular;

static Regular regular(const Context *ctx, Kind kind, int root) {
    bool is_root = ctx->rank == root;
    return (Regular){
        .kind = kind,
        .root = root,
        .gives = is_root || (kind != BROADCAST && kind != SCATTER),
        .gets = is_root || (kind != REDUCE && kind != GATHER),
        .cuts_x = kind == REDUCE_SCATTER || kind == SCATTER || kind == ALL_TO_ALL,
        .joins_out = kind == GATHER || kind == ALL_GATHER || kind == ALL_TO_ALL,
    };
}

/* Takes the shapes from x, or from out where a rank passed no x. */
static bool measure(Regular *call, const View *model, bool is_x, int ranks) {
    Py_ssize_t rows = model->ndim ? model->shape[0] : 1, pieces = is_x && call->cuts_x ? ranks : 1;
    if (rows % pieces || (!model->ndim && (call->cuts_x || call->joins_out)))
        return false;
    call->ndim = model->ndim;
    call->shape = model->shape;
    call->x_rows = rows / pieces * (call->cuts_x ? ranks : 1);
    call->out_rows = rows / pieces * (call->joins_out ? ranks : 1);
    call->piece = model->bytes / (size_t)pieces;
    return true;
}

static bool fits(const Regular *call, const View *out) {
    for (int axis = 0; out->ndim == call->ndim && axis < out->ndim; axis++)
        if (out->shape[axis] != (axis ? call->shape[axis] : call->out_rows))
            return false;
    return out->ndim == call->ndim;
}

static PyObject *allocate(const Context *ctx, const Regular *call, PyObject *dtype) {
    PyObject *shape = PyTuple_New(call->ndim);
    for (int axis = 0; shape && axis < call->ndim; axis++) {
        PyObject *length = PyLong_FromSsize_t(axis ? call->shape[axis] : call->out_rows);
        if (!length || PyTuple_SetItem(shape, axis, length) < 0)
            Py_CLEAR(shape);
    }
    PyObject *array = shape ? PyObject_CallFunctionObjArgs(ctx->empty, shape, dtype, NULL) : NULL;
    Py_XDECREF(shape);
    return array;
}

static void lay_routes(Context *ctx, const Regular *call) {
    bool to_all = call->kind != REDUCE && call->kind != GATHER;
    bool from_all = call->kind != BROADCAST && call->kind != SCATTER;
    for (int rank = 0; rank < ctx->size; rank++) {
        bool sends = call->gives && (to_all || rank == call->root);
        bool receives = call->gets && (from_all || rank == call->root);
        ctx->routes[rank] = (Route){
            {sends && call->cuts_x ? rank * call->piece : 0, sends ? call->piece : 0},
            {receives && call->joins_out ? rank * call->piece : 0, receives ? call->piece : 0}};
    }
}

/* Whether the arrays are either apart or have this rank's own piece in one place. */
static bool placed_well(const Context *ctx, const View *x, const View *out) {
    uintptr_t from = (uintptr_t)x->data, to = (uintptr_t)out->data;
    const Route *own = &ctx->routes[ctx->rank];
    return from + x->bytes <= to || to + out->bytes <= from ||
           from + own->send.start == to + own->receive.start;
}

/* `digest` in call.py does the same. */
static uint64_t mix(uint64_t digest, Py_ssize_t number) {
    digest = (digest + (uint64_t)number + 1) * 0x9E3779B97F4A7C15u;
    return digest ^ digest >> 32;
}

/* What Python has worked out about one collective, op and dtype. */
typedef struct {
    uint64_t seed, most_bytes, itemsize;
    int64_t kernel;
} Recipe;

static const Kernel *kernel_at(int64_t index) {
    return index < 0 ? NULL : &KERNELS[(size_t)index % KERNEL_COUNT];
}

/* A plain NumPy array's dtype, which the array keeps alive, or NULL. */
static PyObject *dtype_of(const Context *ctx, PyObject *array) {
    bool plain = (PyObject *)Py_TYPE(array) == ctx->ndarray;
    return plain ? (PyObject *)PyArray_DESCR((PyArrayObject *)array) : NULL;
}

/* Runs a regular call. Returns its result, False if the ranks' digests differ, or NotImplemented if
 * the call is not regular. */
static PyObject *attempt(Context *ctx, PyObject *const *args) {
    PyObject *x = args[1], *op = args[2], *out = args[4];
    Kind kind = (Kind)(PyLong_AsSize_t(args[0]) % KINDS);
    int overflow;
    long root = PyLong_CheckExact(args[3]) ? PyLong_AsLongAndOverflow(args[3], &overflow) : -1;
    Regular shape = regular(ctx, kind, (int)root);

    bool has_x = x != Py_None, has_out = shape.gets && out != Py_None;
    PyObject *dtype = dtype_of(ctx, has_x ? x : out);
    PyObject *by_dtype = PyDict_GetItem(PyList_GetItem(ctx->recipes, kind), op);
    PyObject *recipe = dtype && by_dtype ? PyDict_GetItem(by_dtype, dtype) : NULL;
    if (!recipe || root < 0 || root >= ctx->size || (shape.gives && !has_x) ||
        (has_out && dtype_of(ctx, out) != dtype))
        return Py_NewRef(Py_NotImplemented);

    Recipe known;
    memcpy(&known, PyBytes_AsString(recipe), sizeof known);
    View from = {0}, to = {0};
    if ((has_x && !look_at(x, 0, known.itemsize, &from)) ||
        (has_out && !look_at(out, NPY_ARRAY_WRITEABLE, known.itemsize, &to)) ||
        !measure(&shape, has_x ? &from : &to, has_x, ctx->size) || (has_out && !fits(&shape, &to)) ||
        shape.piece * (shape.cuts_x || shape.joins_out ? ctx->size : 1) > known.most_bytes)
        return Py_NewRef(Py_NotImplemented);
    lay_routes(ctx, &shape);
    if (shape.gives && has_out && !placed_well(ctx, &from, &to))
        return Py_NewRef(Py_NotImplemented);

    PyObject *result = has_out      ? Py_NewRef(out)
                       : shape.gets ? allocate(ctx, &shape, dtype)
                                    : Py_NewRef(Py_None);
    if (!result)
        return NULL;
    uint64_t digest = mix(known.seed, root);
    for (int axis = 0; axis < shape.ndim; axis++)
        digest = mix(digest, axis ? shape.shape[axis] : shape.x_rows);
    Call call = {ctx, kernel_at(known.kernel), from.data, .digest = digest};
    call.out = shape.gets ? PyArray_BYTES((PyArrayObject *)result) : NULL;
    Outcome outcome = run(&call, kind, shape.root, ctx->routes, shape.piece);
    if (outcome == AGREED)
        return result;
    Py_DECREF(result);
    return outcome == FAILED ? NULL : Py_NewRef(Py_False);
}

/* The fast path of `Dispatcher.shortcut`. Takes the kind, x, op, root, out and algorithm as the
 * user gave them, and passes to `general` whatever it cannot finish. */
static PyObject *ctx_shortcut(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Context *ctx = (Context *)self;
    if (count != 6 || !ctx->general)
        return PyErr_Format(PyExc_TypeError, "expected a bound context and 6 arguments");
    bool automatic = args[5] == ctx->automatic ||
                     (PyUnicode_Check(args[5]) && !PyUnicode_Compare(args[5], ctx->automatic));
    PyObject *result = automatic ? attempt(ctx, args) : Py_NewRef(Py_NotImplemented);
    if (!result) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        result = PyObject_CallFunctionObjArgs(ctx->fail, args[0], error, NULL);
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    } else if (result == Py_False || result == Py_NotImplemented) {
        PyObject *opened = result == Py_False ? Py_True : Py_False;
        Py_DECREF(result);
        result = PyObject_CallFunctionObjArgs(ctx->general, args[0], args[1], args[2], args[3],
                                              args[4], args[5], opened, NULL);
    }
    return result;
}

static PyObject *ctx_bind(PyObject *self, PyObject *args) {
    Context *ctx = (Context *)self;
    if (!PyArg_ParseTuple(args, "OO", &ctx->general, &ctx->fail))
        return NULL;
    Py_INCREF(ctx->general);
    Py_INCREF(ctx->fail);
    return PyObject_GetAttrString(self, "shortcut");
}

static PyObject *ctx_run(PyObject *self, PyObject *args) {
    Context *ctx = (Context *)self;
    unsigned long long digest;
    int kind, root, kernel;
    const char *routes;
    Py_ssize_t route_bytes, longest;
    Py_buffer x, out;
    if (!PyArg_ParseTuple(args, "Kiiiy#ny*w*", &digest, &kind, &root, &kernel, &routes,
                          &route_bytes, &longest, &x, &out))
        return NULL;
    memcpy(ctx->routes, routes, MIN((size_t)route_bytes, ctx->size * sizeof(Route)));
    Call call = {ctx, kernel_at(kernel), x.buf, out.buf, .digest = digest};
    Outcome outcome = run(&call, (Kind)kind, root, ctx->routes, (size_t)longest);
    PyBuffer_Release(&x);
    PyBuffer_Release(&out);
    return outcome == FAILED ? NULL : PyBool_FromLong(outcome == AGREED);
}

static PyObject *ctx_meet(PyObject *self, PyObject *digest) {
    Call call = {.ctx = (Context *)self, .digest = PyLong_AsUnsignedLongLongMask(digest)};
    call.round = atomic_load_explicit(&inbox(&call, call.ctx->rank)->round, memory_order_relaxed);
    Outcome outcome = meet(&call);
    take_gil(&call);
    return outcome == FAILED ? NULL : PyBool_FromLong(outcome == AGREED);
}

static int ctx_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Context *)self)->wait);
    Py_VISIT(((Context *)self)->general);
    Py_VISIT(((Context *)self)->fail);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static void ctx_dealloc(PyObject *self) {
    Context *ctx = (Context *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    PyBuffer_Release(&ctx->memory);
    PyMem_Free(ctx->routes);
    PyMem_Free(ctx->operands);
    Py_XDECREF(ctx->wait);
    Py_XDECREF(ctx->recipes);
    Py_XDECREF(ctx->general);
    Py_XDECREF(ctx->fail);
    Py_XDECREF(ctx->automatic);
    Py_XDECREF(ctx->ndarray);
    Py_XDECREF(ctx->empty);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyObject *ctx_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Context *ctx = (Context *)PyType_GenericAlloc(type, 0);
    PyObject *wait, *recipes, *numpy = NULL;
    int spin;
    bool made = ctx &&
                PyArg_ParseTuple(args, "w*iipiOO!", &ctx->memory, &ctx->rank, &ctx->size,
                                 &spin, &ctx->yields, &wait, &PyList_Type, &recipes) &&
                (numpy = PyImport_ImportModule("numpy")) &&
                (ctx->ndarray = PyObject_GetAttrString(numpy, "ndarray")) &&
                (ctx->empty = PyObject_GetAttrString(numpy, "empty")) &&
                (ctx->automatic = PyUnicode_InternFromString("auto")) &&
                (ctx->routes = PyMem_Calloc(ctx->size, sizeof *ctx->routes)) &&
                (ctx->operands = PyMem_Calloc(ctx->size, sizeof *ctx->operands));
    Py_XDECREF(numpy);
    if (!made) {
        Py_XDECREF((PyObject *)ctx);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    ctx->wait = Py_NewRef(wait);
    ctx->recipes = Py_NewRef(recipes);
    ctx->spins = spin ? SPINS : 0;
    ctx->box_bytes = (size_t)ctx->memory.len / ctx->size / ctx->size;
    return (PyObject *)ctx;
}

static PyMethodDef ctx_methods[] = {
    {"shortcut", (PyCFunction)(void (*)(void))ctx_shortcut, METH_FASTCALL, NULL},
    {"bind", ctx_bind, METH_VARARGS, NULL},
    {"run", ctx_run, METH_VARARGS, NULL},
    {"meet", ctx_meet, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec ctx_spec = {
    .name = "hetps._comm._native.Context",
    .basicsize = sizeof(Context),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, ctx_new},
                             {Py_tp_dealloc, ctx_dealloc},
                             {Py_tp_traverse, ctx_traverse},
                             {Py_tp_methods, ctx_methods},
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
    .m_name = "hetps._comm._native",
    .m_methods = (PyMethodDef[]){{"kernels", list_kernels, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}},
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&module_definition);
    PyObject *type = module ? PyType_FromSpec(&ctx_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Context", type) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
