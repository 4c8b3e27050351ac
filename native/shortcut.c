#include "shortcut.h"

#include <pthread.h>
#include <string.h>

#include "channel_object.h"
#include "glance.h"

#define MOST_RECIPES 4096

/* The arguments of take_shortcut(). */
enum { BINDING, ENGINE, PROCESS_SET, WAY, TENSOR, NAME, ARGUMENT, PRESCALE, POSTSCALE, ARGUMENT_COUNT };
/* The ways, `Binding` and `Recipe`, in the order of halay/_api/shortcuts.py. */
enum { ALLREDUCE, ALLREDUCE_IN_PLACE, BROADCAST, BROADCAST_IN_PLACE, ALLGATHER, ALLTOALL, REDUCESCATTER };
enum { READERS, LEARN };
enum { SIGNATURE, DIGEST, LAYOUT, PAYLOAD, SHARES, ROOT, DOUBTS, ALLOCATE, CARRY_ON };
/* In the order of `Controls` in halay/_engine/controls.py. */
enum { TRANSPORT, HOLDER, UNFINISHED, NAMES_IN_FLIGHT, RECIPES, ROUNDS, RING };

#define AT PyTuple_GetItem

static PyObject *controls_name, *recorder_name, *numbers_name, *zero;

/* All that a recipe depends on. It has no padding. */
typedef struct {
    int64_t way, argument;
    double prescale, postscale;
    Form form;
} Key;

typedef struct {
    PyObject *const *args;
    PyObject *controls, *recipe, *output, *label;
    ChannelObject *owner;
    int way;
    Tensor tensor;
} Trip;

static bool read_scale(PyObject *number, double *scale) {
    if (!PyFloat_CheckExact(number) && !PyLong_CheckExact(number))
        return false;
    *scale = PyFloat_AsDouble(number);
    return true;
}

static PyObject *find_recipe(const Trip *trip, Key *key) {
    PyObject *const *args = trip->args;
    if (!PyLong_Check(args[ARGUMENT]) || !read_scale(args[PRESCALE], &key->prescale) ||
        !read_scale(args[POSTSCALE], &key->postscale))
        return NULL;
    key->argument = PyLong_AsLongLong(args[ARGUMENT]);
    size_t length = offsetof(Key, form) + form_bytes(&key->form);
    PyObject *bytes = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize((const char *)key, (Py_ssize_t)length);
    PyObject *recipes = AT(trip->controls, RECIPES);
    PyObject *recipe = bytes ? Py_XNewRef(PyDict_GetItemWithError(recipes, bytes)) : NULL;
    if (bytes && !recipe) {
        recipe = PyObject_CallFunctionObjArgs(AT(args[BINDING], LEARN), args[PROCESS_SET], args[WAY], args[TENSOR],
                                              args[ARGUMENT], args[PRESCALE], args[POSTSCALE], NULL);
        if (PyDict_Size(recipes) >= MOST_RECIPES)
            PyDict_Clear(recipes);
        if (recipe == Py_None || (recipe && PyDict_SetItem(recipes, bytes, recipe)))
            Py_CLEAR(recipe);
    }
    Py_XDECREF(bytes);
    return recipe;
}

/* Does all that may fail or run Python code. False if the call must go through Python. */
static bool get_ready(Trip *trip) {
    PyObject *readers = AT(trip->args[BINDING], READERS), *tensor = trip->args[TENSOR], *name = trip->args[NAME];
    if (name != Py_None && (!PyUnicode_CheckExact(name) || !PyUnicode_AsUTF8AndSize(name, NULL)))
        return false;
    bool in_place = trip->way == ALLREDUCE_IN_PLACE || trip->way == BROADCAST_IN_PLACE;
    Key key = {.way = trip->way};
    if (!(trip->tensor.source.base = glance(readers, tensor, in_place, &key.form)) ||
        !(trip->recipe = find_recipe(trip, &key)) || !is_beyond_doubt(tensor, AT(trip->recipe, DOUBTS)))
        return false;
    memcpy(&trip->tensor.layout, PyBytes_AsString(AT(trip->recipe, LAYOUT)), sizeof(Layout));
    trip->output =
        in_place ? Py_NewRef(tensor) : PyObject_CallFunctionObjArgs(AT(trip->recipe, ALLOCATE), tensor, NULL);
    trip->tensor.target.base = in_place       ? trip->tensor.source.base
                               : trip->output ? glance(readers, trip->output, true, &key.form)
                                              : NULL;
    return trip->tensor.target.base;
}

/* In Python the call would meet only an error that comes again. Any other, as of a signal handler, is raised here. */
static PyObject *turn_back(Trip *trip) {
    if (!PyErr_Occurred() || !PyErr_ExceptionMatches(PyExc_Exception))
        return decline();
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_CLEAR(trip->recipe);
    Py_CLEAR(trip->output);
    if (get_ready(trip) || !PyErr_Occurred()) {
        PyErr_Restore(type, error, traceback);
        return NULL;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return decline();
}

static bool is_idle(PyObject *controls) {
    return !PyDict_Size(AT(controls, HOLDER)) && !PyDict_Size(AT(controls, UNFINISHED)) &&
           !PyDict_Size(AT(controls, NAMES_IN_FLIGHT));
}

/* Labels the call and takes the wheel, if nothing else is under way. */
static bool claim_wheel(Trip *trip) {
    /* Making a tuple may collect garbage, and so let another thread run. Nothing after it can. */
    PyObject *claim = PyTuple_New(3), *name = trip->args[NAME];
    PyObject *numbers = claim ? PyObject_GetAttr(AT(trip->controls, ROUNDS), numbers_name) : NULL;
    PyObject *thread = numbers ? PyLong_FromUnsignedLong((unsigned long)pthread_self()) : NULL;
    if (thread) {
        PyTuple_SetItem(claim, 0, thread);
        PyTuple_SetItem(claim, 1, Py_NewRef(AT(trip->recipe, SIGNATURE)));
        if (is_idle(trip->controls))
            trip->label = name == Py_None ? PyIter_Next(numbers) : Py_NewRef(name);
        PyTuple_SetItem(claim, 2, Py_NewRef(trip->label ? trip->label : Py_None));
    }
    bool has_wheel = trip->label && !PyDict_SetItem(AT(trip->controls, HOLDER), zero, claim);
    Py_XDECREF(numbers);
    Py_XDECREF(claim);
    return has_wheel;
}

/* Keeps an exception that is set. False if it raises a new one. */
static bool release_wheel(PyObject *controls) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    bool is_released = !PyDict_DelItem(AT(controls, HOLDER), zero);
    if (is_released && PyDict_Size(AT(controls, UNFINISHED))) {
        PyObject *result = PyObject_CallNoArgs(AT(controls, RING));
        is_released = result;
        Py_XDECREF(result);
    }
    if (type)
        PyErr_Restore(type, error, traceback);
    return is_released;
}

static bool have_all_posted(const Channel *channel, const char *payload, size_t length) {
    for (int rank = 0; rank < channel->size; rank++) {
        const Slot *slot = channel_slot(channel, rank);
        if (slot->length != length || memcmp(slot->data, payload, length))
            return false;
    }
    return true;
}

static Outcome move(Channel *channel, int way, Tensor *tensor, const size_t *shares, int root) {
    if (way == BROADCAST_IN_PLACE && root == channel->rank)
        tensor->target.base = NULL;
    switch (way) {
    case ALLGATHER: return allgather(channel, tensor->source, tensor->target, shares);
    case ALLTOALL: return alltoall(channel, tensor->source, shares, tensor->target, shares, shares[0]);
    case REDUCESCATTER: return reducescatter(channel, tensor, shares);
    default: return broadcast(channel, tensor, 1, root);
    }
}

/* True if the call is done, None if its round was void, and the members' payloads if they differ. */
static PyObject *drive(Trip *trip) {
    Channel *channel = &trip->owner->channel;
    Ticket ticket;
    char *payload = NULL;
    Py_ssize_t length = 0;
    size_t shares[channel->size];
    int root = 0;
    bool is_allreduce = trip->way <= ALLREDUCE_IN_PLACE, is_regular = true;
    if (!is_allreduce) {
        root = (int)PyLong_AsLong(AT(trip->recipe, ROOT));
        if (PyBytes_AsStringAndSize(AT(trip->recipe, PAYLOAD), &payload, &length) ||
            !parse_sizes(AT(trip->recipe, SHARES), channel->size, shares))
            return NULL;
    }
    if (!parse_ticket(AT(trip->recipe, DIGEST), trip->label, &ticket) || !enter(trip->owner))
        return NULL;
    channel->is_timed = true;
    Outcome outcome = is_allreduce ? allreduce(channel, &ticket, &trip->tensor, 1)
                                   : round_agree(channel, &ticket, payload, (size_t)length);
    if (!is_allreduce && outcome == OUTCOME_DONE && (is_regular = have_all_posted(channel, payload, (size_t)length)))
        outcome = move(channel, trip->way, &trip->tensor, shares, root);
    if (!resume(trip->owner, outcome))
        return leave_with(trip->owner, NULL);
    PyObject *ending = outcome == OUTCOME_DONE ? Py_True : Py_None;
    return leave_with(trip->owner, is_regular ? Py_NewRef(ending) : collect(channel, NULL, NULL));
}

static PyObject *carry_on(Trip *trip, PyObject *payloads) {
    Py_CLEAR(trip->output);
    return PyObject_CallFunctionObjArgs(AT(trip->recipe, CARRY_ON), trip->args[TENSOR], trip->args[NAME], trip->label,
                                        payloads, NULL);
}

/* Has the engine tell the peers, and replace the exception by the one that the script should see. */
static void give_up(const Trip *trip) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(
        PyObject_CallMethod(trip->args[ENGINE], "give_up", "OOO", error, AT(trip->recipe, SIGNATURE), trip->label));
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

static PyObject *travel(Trip *trip) {
    trip->owner->shortcuts++;
    PyObject *ending = drive(trip), *result = NULL;
    /* The handler of a signal that came during a void round must not raise where nobody would tell the peers. */
    if (ending == Py_None && PyErr_CheckSignals())
        Py_CLEAR(ending);
    if (ending && ending != Py_None)
        result = ending == Py_True ? Py_NewRef(trip->output) : carry_on(trip, ending);
    if (!result && ending != Py_None)
        give_up(trip);
    if (!release_wheel(trip->controls))
        Py_CLEAR(result);
    else if (ending == Py_None)
        result = carry_on(trip, Py_None);
    Py_XDECREF(ending);
    return result;
}

static bool is_open(Trip *trip) {
    PyObject *recorder = PyObject_GetAttr(trip->args[ENGINE], recorder_name);
    Py_XDECREF(recorder);
    trip->controls = recorder == Py_None ? PyObject_GetAttr(trip->args[ENGINE], controls_name) : NULL;
    if (!trip->controls)
        return false;
    trip->owner = (ChannelObject *)AT(trip->controls, TRANSPORT);
    return trip->owner && (PyObject *)Py_TYPE((PyObject *)trip->owner) == ChannelType && is_idle(trip->controls);
}

static PyObject *take_shortcut(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (!takes(given, ARGUMENT_COUNT))
        return NULL;
    Trip trip = {.args = args, .way = (int)PyLong_AsLong(args[WAY])};
    PyObject *result = !is_open(&trip)      ? decline()
                       : !get_ready(&trip)  ? turn_back(&trip)
                       : claim_wheel(&trip) ? travel(&trip)
                                            : decline();
    Py_XDECREF(trip.controls);
    Py_XDECREF(trip.recipe);
    Py_XDECREF(trip.output);
    Py_XDECREF(trip.label);
    return result;
}

static PyMethodDef functions[] = {
    {"take_shortcut", (PyCFunction)(void (*)(void))take_shortcut, METH_FASTCALL, NULL},
    {0},
};

int add_shortcuts(PyObject *module) {
    return !(controls_name = PyUnicode_InternFromString("controls")) ||
           !(recorder_name = PyUnicode_InternFromString("recorder")) ||
           !(numbers_name = PyUnicode_InternFromString("numbers")) || !(zero = PyLong_FromLong(0)) ||
           PyModule_AddFunctions(module, functions);
}
