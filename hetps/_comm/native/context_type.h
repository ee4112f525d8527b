/* The Python types `Context` and `Work`, which _native.pyi describes. */

#pragma once

#include "background.h"
#include "endpoint_type.h"
#include "frames.h"
#include "shortcut.h"

static PyTypeObject *work_type;

static PyObject *work_wait(PyObject *self, PyObject *argument) {
    Work *work = (Work *)self;
    double seconds = PyFloat_AsDouble(argument);
    if (work->ending == PENDING && seconds > 0) {
        Py_BEGIN_ALLOW_THREADS
        await(work, seconds);
        Py_END_ALLOW_THREADS
    }
    Ending ending = work->ending;
    if (ending == BROKEN)
        return conclude(work->ctx, FAILED, NULL, NULL);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(ending);
}

static void work_dealloc(PyObject *self) {
    Work *work = (Work *)self;
    if (work->ctx && work->ending == PENDING)
        stop_background(work->ctx);
    if (work->ending != BROKEN) { /* See `conclude`. */
        PyBuffer_Release(&work->x);
        PyBuffer_Release(&work->out);
    }
    Py_XDECREF(work->packed);
    Py_XDECREF((PyObject *)work->ctx);
    free_object(self);
}

static PyType_Spec work_spec = {
    .name = "hetps._comm._native.Work",
    .basicsize = sizeof(Work),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, work_dealloc},
                             {Py_tp_methods, (PyMethodDef[]){{"wait", work_wait, METH_O, NULL},
                                                             {NULL, NULL, 0, NULL}}},
                             {0, NULL}},
};

static PyObject *context_start(PyObject *self, PyObject *args) {
    Work *work = (Work *)PyType_GenericAlloc(work_type, 0);
    PyObject *packed;
    unsigned long long opening, digest;
    int afresh;
    if (work && PyArg_ParseTuple(args, "Sy*w*KKp", &packed, &work->x, &work->out, &opening, &digest,
                                 &afresh)) {
        work->ctx = (Context *)Py_NewRef(self);
        work->packed = Py_NewRef(packed);
        work->operation = (const Operation *)PyBytes_AsString(packed);
        work->opening = opening, work->digest = digest;
        if (submit(work->ctx, work, afresh))
            return (PyObject *)work;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_XDECREF((PyObject *)work);
    return NULL;
}

static PyObject *context_stop(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    stop_background((Context *)self);
    Py_RETURN_NONE;
}

static PyObject *context_run(PyObject *self, PyObject *args) {
    Context *ctx = (Context *)self;
    PyObject *packed;
    Py_buffer x, out;
    unsigned long long digest;
    int checked;
    if (!PyArg_ParseTuple(args, "Sy*w*Kp", &packed, &x, &out, &digest, &checked))
        return NULL;
    ctx->x = x.buf, ctx->out = out.buf;
    Outcome outcome = operate(ctx, (const Operation *)PyBytes_AsString(packed), digest, checked);
    PyObject *result = conclude(ctx, outcome, x.obj, out.obj);
    PyBuffer_Release(&x);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *context_meet(PyObject *self, PyObject *digest) {
    Context *ctx = (Context *)self;
    return conclude(ctx, meet(ctx, PyLong_AsUnsignedLongLongMask(digest)), NULL, NULL);
}

static PyObject *context_bind(PyObject *self, PyObject *args) {
    Context *ctx = (Context *)self;
    if (!PyArg_ParseTuple(args, "OO", &ctx->general, &ctx->fail))
        return NULL;
    Py_INCREF(ctx->general);
    Py_INCREF(ctx->fail);
    return PyObject_GetAttrString(self, "shortcut");
}

/* A context for frames has three of them as its memory. */
static Envelope *frame_at(const Context *ctx, int index) {
    return (Envelope *)((char *)ctx->memory.buf + index * FRAME_BYTES);
}

static PyObject *context_send(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Context *ctx = (Context *)self;
    if (count != 5)
        return PyErr_Format(PyExc_TypeError, "expected 5 arguments");
    long dest = index_below(args[1], ctx->size), tag = index_below(args[2], LONG_MAX);
    View x;
    if (dest < 0 || dest == ctx->rank ||
        !describe(ctx, args[0], 0, tag, PyLong_AsLong(args[3]), &x, frame_at(ctx, 0)))
        Py_RETURN_FALSE;
    bool fine = send_array(ctx, frame_at(ctx, 0), &x, (int)dest);
    fine = (fine && args[4] == Py_True) || (settle_loans(ctx) && fine);
    return conclude(ctx, fine ? AGREED : FAILED, args[0], NULL);
}

static PyObject *context_settle(PyObject *self, PyObject *lent) {
    Context *ctx = (Context *)self;
    return conclude(ctx, settle_loans(ctx) ? AGREED : FAILED, lent, NULL);
}

static PyObject *context_receive(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Context *ctx = (Context *)self;
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "expected 3 arguments");
    long source = index_below(args[0], ctx->size), tag = index_below(args[1], LONG_MAX);
    if (source < 0 || source == ctx->rank || tag < 0)
        Py_RETURN_FALSE;
    Envelope *expected = frame_at(ctx, 1), *frame = frame_at(ctx, 2);
    View out;
    bool hopeful = describe(ctx, args[2], NPY_ARRAY_WRITEABLE, tag, 0, &out, expected);
    if (!hopeful && args[2] != Py_None)
        Py_RETURN_FALSE;
    reap(ctx->endpoint, 2);
    if (!receive_from(ctx, (int)source, ctx->tags[FRAME_TAG], (char *)frame, FRAME_BYTES))
        return conclude(ctx, FAILED, NULL, ctx->memory.obj);
    expected->kind = frame->kind & ~POSTED;
    if (!hopeful || memcmp(expected, frame, expected->bytes)) {
        take_gil(ctx);
        return PyBytes_FromStringAndSize((char *)frame, frame->bytes + frame->data_bytes);
    }
    memcpy(out.data, (char *)frame + frame->bytes, frame->data_bytes);
    bool fine = receive_body(ctx, out.data, out.bytes - frame->data_bytes, (int)source);
    return conclude(ctx, fine ? AGREED : FAILED, args[2], NULL);
}

static PyObject *context_receive_body(PyObject *self, PyObject *args) {
    Context *ctx = (Context *)self;
    Py_buffer body;
    int source;
    if (!PyArg_ParseTuple(args, "w*i", &body, &source))
        return NULL;
    bool fine = receive_body(ctx, body.buf, (size_t)body.len, source);
    PyObject *result = conclude(ctx, fine ? AGREED : FAILED, body.obj, NULL);
    PyBuffer_Release(&body);
    return result;
}

static PyObject *context_ready(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    Context *ctx = (Context *)self;
    bool ready = true;
    Py_BEGIN_ALLOW_THREADS
    ready = !ctx->condition || ctx->condition(ctx);
    Py_END_ALLOW_THREADS
    if (!ready && failure_of(ctx))
        return PyErr_Format(hetps_error, "%s", failure_of(ctx));
    return PyBool_FromLong(ready);
}

static PyObject *context_waiting(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    Context *ctx = (Context *)self;
    return Py_BuildValue("iKK", (int)ctx->awaited, (unsigned long long)ctx->meeting,
                         (unsigned long long)ctx->waits);
}

static int context_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Context *)self)->wait);
    Py_VISIT(((Context *)self)->general);
    Py_VISIT(((Context *)self)->fail);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static void context_dealloc(PyObject *self) {
    Context *ctx = (Context *)self;
    PyObject_GC_UnTrack(self);
    stop_background(ctx);
    PyBuffer_Release(&ctx->memory);
    free_spare_scratch(ctx);
    free(ctx->ranks);
    free(ctx->steps);
    free(ctx->spans);
    free(ctx->operands);
    free(ctx->sends);
    Py_XDECREF((PyObject *)ctx->endpoint);
    Py_XDECREF(ctx->wait);
    Py_XDECREF(ctx->recipes);
    Py_XDECREF(ctx->plans);
    Py_XDECREF(ctx->general);
    Py_XDECREF(ctx->fail);
    free_object(self);
}

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"endpoint", "rank",        "ranks", "tags",     "memory",
                            "recipes",  "wait",        "spin",  "patience", "capacity",
                            "steps",    "single_copy", "plans", NULL};
    Context *ctx = (Context *)PyType_GenericAlloc(type, 0);
    PyObject *endpoint, *recipes, *wait, *plans = NULL;
    const char *ranks, *steps = NULL;
    Py_ssize_t rank_bytes, step_bytes = 0, capacity = 0;
    int spin, single_copy = 0;
    _Static_assert(LANES == 3, "the format has a tag for each lane");
    if (!ctx || !PyArg_ParseTupleAndKeywords(
                    args, keywords, "Oiy#(iiii)w*OOpd|nz#pO", names, &endpoint, &ctx->rank, &ranks,
                    &rank_bytes, &ctx->tags[0], &ctx->tags[1], &ctx->tags[2], &ctx->tags[3],
                    &ctx->memory, &recipes, &wait, &spin, &ctx->patience, &capacity, &steps,
                    &step_bytes, &single_copy, &plans)) {
        Py_XDECREF((PyObject *)ctx);
        return NULL;
    }
    size_t size = (size_t)rank_bytes / sizeof *ctx->ranks;
    ctx->size = (int)size;
    ctx->endpoint = Py_TYPE(endpoint) == endpoint_type ? (Endpoint *)Py_NewRef(endpoint) : NULL;
    ctx->ranks = memcpy(allocate_small((size_t)rank_bytes), ranks, (size_t)rank_bytes);
    ctx->steps =
        steps ? memcpy(allocate_small((size_t)step_bytes), steps, (size_t)step_bytes) : NULL;
    ctx->step_count = (size_t)step_bytes / sizeof(Step);
    ctx->capacity = (size_t)capacity;
    ctx->single_copy = single_copy;
    ctx->spans = allocate_small(2 * size * sizeof *ctx->spans);
    ctx->operands = allocate_small(size * sizeof *ctx->operands);
    ctx->sends = allocate_small(MAX(ctx->step_count, OFFERS) * sizeof *ctx->sends);
    ctx->spins = spin ? SPINS : 0;
    ctx->plans = Py_XNewRef(plans);
    ctx->wait = Py_NewRef(wait);
    ctx->recipes = Py_NewRef(recipes);
    pthread_mutex_init(&ctx->lock, NULL);
    pthread_cond_init(&ctx->changed, NULL);
    return (PyObject *)ctx;
}

#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL
static PyMethodDef context_methods[] = {
    {"bind", context_bind, METH_VARARGS, NULL},
    {"shortcut", FAST(context_shortcut), NULL},
    {"meet", context_meet, METH_O, NULL},
    {"run", context_run, METH_VARARGS, NULL},
    {"start", context_start, METH_VARARGS, NULL},
    {"stop", context_stop, METH_NOARGS, NULL},
    {"send", FAST(context_send), NULL},
    {"settle", context_settle, METH_O, NULL},
    {"receive", FAST(context_receive), NULL},
    {"receive_body", context_receive_body, METH_VARARGS, NULL},
    {"ready", context_ready, METH_NOARGS, NULL},
    {"waiting", context_waiting, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec context_spec = {
    .name = "hetps._comm._native.Context",
    .basicsize = sizeof(Context),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, context_new},
                             {Py_tp_dealloc, context_dealloc},
                             {Py_tp_traverse, context_traverse},
                             {Py_tp_methods, context_methods},
                             {0, NULL}},
};
