/* The extension `hetps._comm._native`. It is one translation unit, so that calls can be inlined.
 *
 * From the bottom:
 *
 *     system.h, kernels.h, mpi.h     the clock, copies and reductions, and the MPI library
 *     queue.h, endpoint.h            sends and receives, through shared memory or MPI
 *     context.h                      a process group's state, and how a call waits
 *     boxes.h, direct.h              the handshake and the collectives within one host
 *     handshake.h                    the handshake by messages, in log n rounds
 *     executor.h                     lowered plans
 *     operation.h, background.h      one collective, on the caller's thread or on another
 *     arrays.h, shortcut.h, frames.h the users' calls, straight from their arguments
 *     endpoint_type.h, context_type.h  the types that Python sees
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "context_type.h"

static PyObject *list_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *names = PyList_New(KERNEL_COUNT);
    for (size_t index = 0; names && index < KERNEL_COUNT; index++) {
        PyObject *name = Py_BuildValue("ss", KERNELS[index].op, KERNELS[index].dtype);
        if (!name || PyList_SetItem(names, (Py_ssize_t)index, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *read_from(PyObject *Py_UNUSED(module), PyObject *args) {
    int process;
    unsigned long long address;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "iKw*", &process, &address, &buffer))
        return NULL;
    bool copied =
        copy_across(process, READ, buffer.buf, (char *)(uintptr_t)address, (size_t)buffer.len);
    PyBuffer_Release(&buffer);
    return PyBool_FromLong(copied);
}

static struct PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "hetps._comm._native",
    .m_methods = (PyMethodDef[]){{"kernels", list_kernels, METH_NOARGS, NULL},
                                 {"read_from", read_from, METH_VARARGS, NULL},
                                 {NULL, NULL, 0, NULL}},
};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&module_definition), *numpy = NULL, *errors = NULL;
    bool made =
        module && (numpy = PyImport_ImportModule("numpy")) &&
        (ndarray_type = PyObject_GetAttrString(numpy, "ndarray")) &&
        (numpy_empty = PyObject_GetAttrString(numpy, "empty")) &&
        (errors = PyImport_ImportModule("hetps._core.errors")) &&
        (hetps_error = PyObject_GetAttrString(errors, "HetpsError")) &&
        (auto_text = PyUnicode_InternFromString("auto")) &&
        (endpoint_type = add_type(module, &endpoint_spec)) &&
        (transfer_type = add_type(module, &transfer_spec)) &&
        (work_type = add_type(module, &work_spec)) && add_type(module, &context_spec) &&
        PyModule_AddIntConstant(module, "QUEUE_HEADER_BYTES", ROUND_UP(sizeof(Queue), PAGE)) == 0;
    Py_XDECREF(numpy);
    Py_XDECREF(errors);
    if (!made)
        Py_CLEAR(module);
    return module;
}
