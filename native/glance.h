/* Finds a plain tensor's memory and shape, in a fraction of the time that its Python attributes would take. */
#ifndef HALAY_GLANCE_H
#define HALAY_GLANCE_H

#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GLANCE_AXES 8

/* It has no padding, so its bytes can be a key. Whoever keeps the key keeps the dtype, or another could take its
 * address. */
typedef struct {
    const PyObject *dtype;
    int64_t count;
    int64_t lengths[GLANCE_AXES];
} Form;

static inline size_t form_bytes(const Form *form) {
    return offsetof(Form, lengths) + (size_t)form->count * sizeof *form->lengths;
}

/* Where the elements lie, or NULL unless they are contiguous in host memory. An exception may then be set.
 * `readers` is as `QuickAdapter.readers` in halay/_api/adapter.py. */
char *glance(PyObject *readers, PyObject *tensor, bool writable, Form *form);

/* Whether each of the functions returns False for the tensor. If not, an exception may be set. */
bool is_beyond_doubt(PyObject *tensor, PyObject *doubts);

/* Returns None in place of any exception but an interrupt. The call meets it again in Python, and tells the peers. */
PyObject *decline(void);

int add_glances(PyObject *module);

#endif
