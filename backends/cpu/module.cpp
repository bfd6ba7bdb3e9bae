// The Python module `arraycheck.kernels._cpu`, on the stable ABI. See _cpu.pyi for its use.
#include <Python.h>

#include <cstdlib>
#include <new>

#include "machine.hpp"
#include "reduce.hpp"

namespace {

using namespace arraycheck;

// Below this, getting the GIL back could take a thousand times as long as the work.
constexpr Py_ssize_t min_bytes_without_gil = 32 << 10;

constexpr const char* plan_name = "arraycheck.kernels._cpu.Plan";

struct Plan {
    Format format;
    const Loops* loops;
    bool swapped;
};

PyObject* list_instruction_sets(PyObject*, PyObject*) {
    const auto& sets = instruction_sets();
    PyObject* names = PyTuple_New(static_cast<Py_ssize_t>(sets.size()));
    for (size_t i = 0; names && i < sets.size(); ++i) {
        PyObject* name = PyUnicode_FromString(sets[i].name);
        if (!name || PyTuple_SetItem(names, static_cast<Py_ssize_t>(i), name) < 0) Py_CLEAR(names);
    }
    return names;
}

PyObject* make_plan(PyObject*, PyObject* args) {
    Format format;
    unsigned set;
    int kind, lone_nan, swapped;
    long long max_finite, infinity;
    if (!PyArg_ParseTuple(args, "IiiiiiLLpp", &set, &kind, &format.bytes, &format.parts,
                          &format.mantissa, &format.bias, &max_finite, &infinity, &lone_nan,
                          &swapped)) {
        return nullptr;
    }
    format.kind = static_cast<Kind>(kind);
    format.max_finite = max_finite;
    format.infinity = infinity;
    format.negative_zero_is_nan = lone_nan;
    const auto& sets = instruction_sets();
    const Loops* loops = set < sets.size() ? sets[set].loops_for(format) : nullptr;
    if (!loops) Py_RETURN_NONE;
    auto* plan = new (std::nothrow) Plan{format, loops, swapped != 0};
    if (!plan) return PyErr_NoMemory();
    PyObject* capsule = PyCapsule_New(plan, plan_name, [](PyObject* self) {
        delete static_cast<Plan*>(PyCapsule_GetPointer(self, plan_name));
    });
    if (!capsule) delete plan;
    return capsule;
}

// Lets Ctrl-C end the reading of a huge file. The context is the saved thread state.
bool signal_raised(void* context) {
    auto* state = static_cast<PyThreadState**>(context);
    PyEval_RestoreThread(*state);
    const bool raised = PyErr_CheckSignals() != 0;
    *state = PyEval_SaveThread();
    return raised;
}

PyObject* extreme(const Format& format, const Summary& summary, int64_t key) {
    if (summary.low > summary.high) Py_RETURN_NONE;
    switch (format.kind) {
        case Kind::Float:
        case Kind::UnsignedFloat: return PyFloat_FromDouble(decode_float(format, key));
        case Kind::Unsigned:
            return PyLong_FromUnsignedLongLong(static_cast<uint64_t>(key) +
                                               (uint64_t{1} << (8 * format.bytes - 1)));
        default: return PyLong_FromLongLong(key);
    }
}

PyObject* index_tuple(int64_t index, const Py_buffer& view) {
    if (index == no_index) Py_RETURN_NONE;
    PyObject* tuple = PyTuple_New(view.ndim);
    for (int d = view.ndim - 1; tuple && d >= 0; index /= view.shape[d--]) {
        PyObject* item = PyLong_FromLongLong(index % view.shape[d]);
        if (!item || PyTuple_SetItem(tuple, d, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject* reduce_view(const Plan& plan, const Py_buffer& view, int wanted, int max_threads) {
    const Format& format = plan.format;
    if (view.itemsize != format.bytes * format.parts || view.ndim > max_dims) {
        return PyErr_Format(PyExc_ValueError, "cannot read %d dimensions of %zd-byte items as %d-byte ones",
                            view.ndim, view.itemsize, format.bytes * format.parts);
    }
    const Layout layout(format, plan.swapped, static_cast<const char*>(view.buf), view.ndim,
                        view.shape, view.strides);
    PyThreadState* state = view.len >= min_bytes_without_gil ? PyEval_SaveThread() : nullptr;
    Result result;
    bool out_of_memory = false;
    try {
        result = reduce({format, *plan.loops, layout, wanted, max_threads,
                         state ? signal_raised : nullptr, &state});
    } catch (const std::bad_alloc&) {
        out_of_memory = true;
    }
    if (state) PyEval_RestoreThread(state);
    if (out_of_memory) return PyErr_NoMemory();
    if (PyErr_Occurred()) return nullptr;

    const Summary& s = result.summary;
    const long long size = layout.size(), nan = s.nan, posinf = s.posinf, neginf = s.neginf;
    const long long zero = s.zero, subnormal = s.subnormal;
    const long long terms = wanted ? 0 : (size - nan - posinf - neginf) * format.parts;
    return Py_BuildValue("LLLLLLNNLddiNs", size, nan, posinf, neginf, zero, subnormal,
                         extreme(format, s, s.low), extreme(format, s, s.high), terms, s.sum,
                         s.squares, s.exponent, index_tuple(result.first_bad, view), "cpu");
}

PyObject* reduce_buffer(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "reduce takes 4 arguments");
    const auto* plan = static_cast<const Plan*>(PyCapsule_GetPointer(args[0], plan_name));
    if (!plan) return nullptr;
    const long wanted = PyLong_AsLong(args[2]), max_threads = PyLong_AsLong(args[3]);
    if (PyErr_Occurred()) return nullptr;
    // Asking for no format string lets NumPy export dtypes that the protocol cannot name.
    Py_buffer view;
    if (PyObject_GetBuffer(args[1], &view, PyBUF_STRIDES) < 0) return nullptr;
    PyObject* result = reduce_view(*plan, view, static_cast<int>(wanted),
                                   static_cast<int>(max_threads < INT_MAX ? max_threads : INT_MAX));
    PyBuffer_Release(&view);
    return result;
}

PyObject* get_variable(PyObject*, PyObject* name) {
    const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
    if (!text) return nullptr;
    const char* value = std::getenv(text);
    if (!value) Py_RETURN_NONE;
    return PyUnicode_DecodeFSDefault(value);
}

PyMethodDef methods[] = {
    {"getenv", get_variable, METH_O, nullptr},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, nullptr},
    {"plan", make_plan, METH_VARARGS, nullptr},
    {"reduce", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(reduce_buffer)),
     METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace

PyMODINIT_FUNC PyInit__cpu() { return PyModuleDef_Init(&definition); }
