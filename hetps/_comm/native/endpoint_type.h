/* The Python types `Endpoint` and `Transfer`, which _native.pyi describes. */

#pragma once

#include "context.h"

static PyTypeObject *endpoint_type, *transfer_type;

typedef struct {
    PyObject_HEAD
    Endpoint *end;
    Transfer *transfer; /* NULL once it has finished. */
    Py_buffer buffer;
} TransferObject;

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *transfer_done(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    TransferObject *it = (TransferObject *)self;
    PyThreadState *thread = it->transfer && it->buffer.len > GIL_BYTES ? PyEval_SaveThread() : NULL;
    bool done = retire(it->end, &it->transfer);
    if (thread)
        PyEval_RestoreThread(thread);
    if (!done && it->end->failure)
        return PyErr_Format(hetps_error, "%s", it->end->failure);
    return PyBool_FromLong(done);
}

static PyObject *transfer_cancel(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    TransferObject *it = (TransferObject *)self;
    if (it->transfer)
        cancel(it->end, it->transfer, true);
    Py_RETURN_NONE;
}

static void transfer_dealloc(PyObject *self) {
    TransferObject *it = (TransferObject *)self;
    if (it->transfer)
        cancel(it->end, it->transfer, false);
    /* Otherwise MPI or another rank may still touch the buffer. */
    if (!it->transfer || (it->transfer->state == DONE && retire(it->end, &it->transfer)))
        PyBuffer_Release(&it->buffer);
    Py_XDECREF((PyObject *)it->end);
    free_object(self);
}

static PyType_Spec transfer_spec = {
    .name = "hetps._comm._native.Transfer",
    .basicsize = sizeof(TransferObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, transfer_dealloc},
                             {Py_tp_methods,
                              (PyMethodDef[]){{"done", transfer_done, METH_NOARGS, NULL},
                                              {"cancel", transfer_cancel, METH_NOARGS, NULL},
                                              {NULL, NULL, 0, NULL}}},
                             {0, NULL}},
};

static PyObject *endpoint_start(PyObject *self, PyObject *args) {
    Endpoint *end = (Endpoint *)self;
    TransferObject *it = (TransferObject *)PyType_GenericAlloc(transfer_type, 0);
    PyObject *array;
    int peer, tag, sending;
    if (!it || !PyArg_ParseTuple(args, "Oiip", &array, &peer, &tag, &sending) ||
        PyObject_GetBuffer(array, &it->buffer, sending ? PyBUF_SIMPLE : PyBUF_WRITABLE) < 0) {
        Py_XDECREF((PyObject *)it);
        return NULL;
    }
    it->end = (Endpoint *)Py_NewRef(self);
    size_t bytes = (size_t)it->buffer.len;
    it->transfer = sending ? start_send(end, it->buffer.buf, bytes, peer, tag)
                           : start_receive(end, it->buffer.buf, bytes, peer, tag);
    return (PyObject *)it;
}

static PyObject *endpoint_has_message(PyObject *self, PyObject *args) {
    Endpoint *end = (Endpoint *)self;
    int peer, tag;
    if (!PyArg_ParseTuple(args, "ii", &peer, &tag))
        return NULL;
    return PyBool_FromLong(has_message(end, end->neighbors[peer], tag));
}

static PyObject *endpoint_unsent(PyObject *self, PyObject *withdraw) {
    Endpoint *end = (Endpoint *)self;
    List held = {0};
    pthread_mutex_lock(&end->lock);
    held = end->detached;
    end->detached = (List){0};
    pthread_mutex_unlock(&end->lock);
    PyObject *peers = PySet_New(NULL);
    for (Transfer *each; (each = take_out(&held, held.first));) {
        if (withdraw == Py_True && each->sending)
            cancel(end, each, false);
        if (retire(end, &each))
            continue;
        PyObject *peer = peers ? PyLong_FromLong(each->peer) : NULL;
        if (!peer || PySet_Add(peers, peer) < 0)
            Py_CLEAR(peers);
        Py_XDECREF(peer);
        detach(end, each);
    }
    return peers;
}

static PyObject *endpoint_add_neighbors(PyObject *self, PyObject *args) {
    Endpoint *end = (Endpoint *)self;
    const int64_t(*local)[2]; /* The rank and the process of all on this host. */
    Py_ssize_t bytes;
    int single_copy;
    if (!PyArg_ParseTuple(args, "w*y#p", &end->memory, &local, &bytes, &single_copy))
        return NULL;
    size_t count = (size_t)bytes / sizeof *local, own = 0;
    size_t queue_bytes = (size_t)end->memory.len / count / count;
    end->single_copy = single_copy;
    end->ring_bytes = queue_bytes - ROUND_UP(sizeof(Queue), PAGE);
    while (local[own][0] != end->rank)
        own++;
    for (size_t other = 0; other < count; other++) {
        if (other == own)
            continue;
        Neighbor *neighbor = end->neighbors[local[other][0]] = allocate_small(sizeof *neighbor);
        *neighbor = (Neighbor){
            .rank = (int)local[other][0],
            .process = (pid_t)local[other][1],
            .out.queue = (Queue *)((char *)end->memory.buf + (own * count + other) * queue_bytes),
            .in.queue = (Queue *)((char *)end->memory.buf + (other * count + own) * queue_bytes),
        };
    }
    Py_RETURN_NONE;
}

static void endpoint_dealloc(PyObject *self) {
    Endpoint *end = (Endpoint *)self;
    for (int rank = 0; end->neighbors && rank < end->size; rank++) {
        Neighbor *neighbor = end->neighbors[rank];
        while (neighbor && neighbor->unexpected.first)
            free_transfer(take_out(&neighbor->unexpected, neighbor->unexpected.first));
        free(neighbor);
    }
    PyMem_Free(end->neighbors);
    PyBuffer_Release(&end->memory);
    free_object(self);
}

static Handle handle_of(unsigned long long value, bool is_pointer) {
    return is_pointer ? (Handle){.pointer = (void *)(uintptr_t)value}
                      : (Handle){.number = (int)value};
}

static PyObject *endpoint_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Endpoint *end = (Endpoint *)PyType_GenericAlloc(type, 0);
    unsigned long long at[5], comm, byte;
    int pointers;
    if (!end ||
        !PyArg_ParseTuple(args, "(KKKKK)pKKiiii", &at[0], &at[1], &at[2], &at[3], &at[4], &pointers,
                          &comm, &byte, &end->rank, &end->size, &end->slot_tag,
                          &end->data_tag_offset) ||
        !(end->neighbors = PyMem_Calloc((size_t)end->size, sizeof *end->neighbors))) {
        Py_XDECREF((PyObject *)end);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
#define FUNCTION(index) (Function *)(uintptr_t)at[index]
    end->mpi = (Mpi){FUNCTION(0), FUNCTION(1), FUNCTION(2), FUNCTION(3), FUNCTION(4),
                     handle_of(comm, pointers), handle_of(byte, pointers), pointers};
#undef FUNCTION
    pthread_mutex_init(&end->lock, NULL);
    return (PyObject *)end;
}

static PyMethodDef endpoint_methods[] = {
    {"add_neighbors", endpoint_add_neighbors, METH_VARARGS, NULL},
    {"start", endpoint_start, METH_VARARGS, NULL},
    {"has_message", endpoint_has_message, METH_VARARGS, NULL},
    {"unsent", endpoint_unsent, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec endpoint_spec = {
    .name = "hetps._comm._native.Endpoint",
    .basicsize = sizeof(Endpoint),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, endpoint_new},
                             {Py_tp_dealloc, endpoint_dealloc},
                             {Py_tp_methods, endpoint_methods},
                             {0, NULL}},
};
