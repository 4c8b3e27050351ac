/* A blocking call on one plain tensor, from the public function to the result without Python in between.
 *
 * It takes the steps of the engine's direct path, so its peers may be on either. All that it knows about a call comes
 * from a recipe, which halay/_api/shortcuts.py makes once for each dtype, shape and set of arguments.
 */
#ifndef HALAY_SHORTCUT_H
#define HALAY_SHORTCUT_H

#include <Python.h>

int add_shortcuts(PyObject *module);

#endif
