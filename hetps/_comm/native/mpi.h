/* Calls into the MPI library that mpi4py has loaded, through addresses that Python looked up.
 *
 * So the extension needs no MPI to build, and one build serves every MPI. The libraries differ only
 * in their handles, which are ints in MPICH and Intel MPI, and pointers in Open MPI.
 */

#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef union {
    int number;
    void *pointer;
} Handle;

typedef void Function(void);

typedef struct {
    Function *isend, *irecv, *iprobe, *test, *cancel;
    Handle comm, byte;
    bool has_pointers;
} Mpi;

/* Larger than any MPI_Status. MPI_STATUS_IGNORE has another value in each library. */
typedef struct {
    long long fields[16];
} Status;

/* Each returns MPI's error code, which is 0 for success. */

static int mpi_start(const Mpi *mpi, bool sending, void *data, size_t bytes, int peer, int tag,
                     Handle *request) {
    Function *start = sending ? mpi->isend : mpi->irecv;
    if (mpi->has_pointers)
        return ((int (*)(void *, int, void *, int, int, void *, Handle *))start)(
            data, (int)bytes, mpi->byte.pointer, peer, tag, mpi->comm.pointer, request);
    return ((int (*)(void *, int, int, int, int, int, Handle *))start)(
        data, (int)bytes, mpi->byte.number, peer, tag, mpi->comm.number, request);
}

static int mpi_probe(const Mpi *mpi, int peer, int tag, int *found) {
    Status status;
    if (mpi->has_pointers)
        return ((int (*)(int, int, void *, int *, Status *))mpi->iprobe)(
            peer, tag, mpi->comm.pointer, found, &status);
    return ((int (*)(int, int, int, int *, Status *))mpi->iprobe)(peer, tag, mpi->comm.number,
                                                                  found, &status);
}

static int mpi_test(const Mpi *mpi, Handle *request, int *done) {
    Status status;
    return ((int (*)(Handle *, int *, Status *))mpi->test)(request, done, &status);
}

static int mpi_cancel(const Mpi *mpi, Handle *request) {
    return ((int (*)(Handle *))mpi->cancel)(request);
}
