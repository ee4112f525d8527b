/* Reads a NumPy array's fields directly: the buffer protocol costs as much as a small collective.
 */

#pragma once

#include <Python.h>
#include <stdbool.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

static PyObject *ndarray_type, *numpy_empty;

typedef struct {
    char *data;
    const Py_ssize_t *shape;
    int ndim;
    size_t bytes;
} View;

/* A plain NumPy array's dtype, which the array keeps alive, or NULL. */
static PyObject *dtype_of(PyObject *array) {
    bool plain = (PyObject *)Py_TYPE(array) == ndarray_type;
    return plain ? (PyObject *)PyArray_DESCR((PyArrayObject *)array) : NULL;
}

/* Fills `view`. False unless the array is aligned, contiguous, and has these further flags. */
static bool look_at(PyObject *object, int flags, size_t itemsize, View *view) {
    PyArrayObject *array = (PyArrayObject *)object;
    *view = (View){PyArray_BYTES(array), PyArray_DIMS(array), PyArray_NDIM(array), itemsize};
    for (int axis = 0; axis < view->ndim; axis++)
        view->bytes *= (size_t)view->shape[axis];
    return PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO | flags);
}

/* A plain int from 0 to below `limit`, or else -1. */
static long index_below(PyObject *number, long limit) {
    int overflow;
    long index = PyLong_CheckExact(number) ? PyLong_AsLongAndOverflow(number, &overflow) : -1;
    return 0 <= index && index < limit ? index : -1;
}
