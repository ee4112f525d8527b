/* Makes the common collective calls straight from the user's arguments.
 *
 * Python keeps all that need not be fast: unusual arrays, uneven lengths, first calls and errors.
 */

#pragma once

#include "arrays.h"
#include "operation.h"

static PyObject *auto_text;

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

static PyObject *allocate(const Regular *call, PyObject *dtype) {
    PyObject *shape = PyTuple_New(call->ndim);
    for (int axis = 0; shape && axis < call->ndim; axis++) {
        PyObject *length = PyLong_FromSsize_t(axis ? call->shape[axis] : call->out_rows);
        if (!length || PyTuple_SetItem(shape, axis, length) < 0)
            Py_CLEAR(shape);
    }
    PyObject *array = shape ? PyObject_CallFunctionObjArgs(numpy_empty, shape, dtype, NULL) : NULL;
    Py_XDECREF(shape);
    return array;
}

static size_t total_bytes(const Regular *call, int ranks) {
    return call->piece * (call->cuts_x ? ranks : 1) * (call->joins_out ? ranks : 1);
}

/* As `Task.routes` does. */
static void lay_routes(Context *ctx, const Regular *call) {
    bool to_all = call->kind != REDUCE && call->kind != GATHER;
    bool from_all = call->kind != BROADCAST && call->kind != SCATTER;
    for (int rank = 0; rank < ctx->size; rank++) {
        bool sends = call->gives && (to_all || rank == call->root);
        bool receives = call->gets && (from_all || rank == call->root);
        ((Route *)ctx->spans)[rank] = (Route){
            {sends && call->cuts_x ? rank * call->piece : 0, sends ? call->piece : 0},
            {receives && call->joins_out ? rank * call->piece : 0, receives ? call->piece : 0}};
    }
}

/* As `Task.places` does. Returns how many there are. */
static size_t lay_places(Context *ctx, const Regular *call) {
    size_t row = call->piece * (call->cuts_x ? ctx->size : 1), count = 1;
    ctx->spans[0] = (Span){call->joins_out ? ctx->rank * row : 0, call->gives ? row : 0};
    if (call->gets && !call->cuts_x)
        ctx->spans[count++] = (Span){0, total_bytes(call, ctx->size)};
    for (int rank = 0; call->cuts_x && rank < (call->joins_out ? ctx->size : 1); rank++)
        ctx->spans[count++] = (Span){rank * row + ctx->rank * call->piece, call->piece};
    return count;
}

static bool overlap(const View *x, const View *out) {
    uintptr_t from = (uintptr_t)x->data, to = (uintptr_t)out->data;
    return from < to + out->bytes && to < from + x->bytes;
}

/* Whether the arrays are either apart or have this rank's own piece in one place. */
static bool placed_well(const Context *ctx, const Regular *call, const View *x, const View *out) {
    uintptr_t from = (uintptr_t)x->data, to = (uintptr_t)out->data, own = ctx->rank * call->piece;
    return !overlap(x, out) || from + (call->cuts_x ? own : 0) == to + (call->joins_out ? own : 0);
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

static PyObject *plan_for(const Context *ctx, uint64_t key) {
    PyObject *number = PyLong_FromUnsignedLongLong(key);
    PyObject *plan = number ? PyDict_GetItem(ctx->plans, number) : NULL;
    Py_XDECREF(number);
    return plan;
}

static Outcome run_directly(Context *ctx, const Regular *call) {
    if (ctx->steps)
        return direct(ctx, call->kind, call->root, ctx->spans, lay_places(ctx, call),
                      total_bytes(call, ctx->size));
    lay_routes(ctx, call);
    return direct(ctx, call->kind, call->root, ctx->spans, 0, call->piece);
}

/* Runs a regular call. Returns its result, False if the ranks' digests differ, or NotImplemented if
 * the call is not regular. */
static PyObject *attempt(Context *ctx, PyObject *const *args) {
    PyObject *x = args[1], *op = args[2], *out = args[4];
    long kind = index_below(args[0], KINDS), root = index_below(args[3], ctx->size);
    if (kind < 0 || root < 0)
        return Py_NewRef(Py_NotImplemented);
    Regular shape = regular(ctx, (Kind)kind, (int)root);

    bool has_x = x != Py_None, has_out = shape.gets && out != Py_None;
    PyObject *dtype = dtype_of(has_x ? x : out);
    PyObject *by_dtype = PyDict_GetItem(PyList_GetItem(ctx->recipes, kind), op);
    PyObject *recipe = dtype && by_dtype ? PyDict_GetItem(by_dtype, dtype) : NULL;
    if (!recipe || (shape.gives && !has_x) || (has_out && dtype_of(out) != dtype))
        return Py_NewRef(Py_NotImplemented);

    Recipe known;
    memcpy(&known, PyBytes_AsString(recipe), sizeof known);
    View from = {0}, to = {0};
    if ((has_x && !look_at(x, 0, known.itemsize, &from)) ||
        (has_out && !look_at(out, NPY_ARRAY_WRITEABLE, known.itemsize, &to)) ||
        !measure(&shape, has_x ? &from : &to, has_x, ctx->size) ||
        (has_out && !fits(&shape, &to)) ||
        (shape.gives && has_out && !placed_well(ctx, &shape, &from, &to)))
        return Py_NewRef(Py_NotImplemented);

    uint64_t digest = mix(known.seed, root);
    for (int axis = 0; axis < shape.ndim; axis++)
        digest = mix(digest, axis ? shape.shape[axis] : shape.x_rows);
    PyObject *plan = NULL;
    if (shape.piece * (shape.cuts_x || shape.joins_out ? ctx->size : 1) > known.most_bytes) {
        bool in_place = shape.gives && has_out && overlap(&from, &to);
        if ((in_place && kind == ALL_TO_ALL) || !(plan = plan_for(ctx, digest ^ in_place)))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    }

    PyObject *result = has_out      ? Py_NewRef(out)
                       : shape.gets ? allocate(&shape, dtype)
                                    : Py_NewRef(Py_None);
    if (!result)
        return NULL;
    ctx->digest = digest;
    ctx->kernel = kernel_at(known.kernel);
    ctx->x = from.data;
    ctx->out = shape.gets ? PyArray_BYTES((PyArrayObject *)result) : NULL;
    Outcome outcome = plan ? operate(ctx, (const Operation *)PyBytes_AsString(plan), digest, true)
                           : run_directly(ctx, &shape);
    take_gil(ctx);
    if (outcome == AGREED)
        return result;
    PyObject *verdict = conclude(ctx, outcome, x, result);
    Py_DECREF(result);
    return verdict;
}

/* The fast path of `Dispatcher.shortcut`. Takes the kind, x, op, root, out and algorithm as the
 * user gave them, and passes to `general` whatever it cannot finish. */
static PyObject *context_shortcut(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Context *ctx = (Context *)self;
    if (count != 6 || !ctx->general)
        return PyErr_Format(PyExc_TypeError, "expected a bound context and 6 arguments");
    bool automatic = args[5] == auto_text ||
                     (PyUnicode_Check(args[5]) && !PyUnicode_Compare(args[5], auto_text));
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
