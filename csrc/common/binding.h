// Fills the kernels' plain structs from Python objects, field by field, by name and with each type checked.
// Only bindings include this.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "common/block.h"
#include "common/context.h"

namespace dimkrum {

namespace py = pybind11;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// Interned once, so that looking a field up costs a few nanoseconds.
#define DIMKRUM_NAME(text) [] { static const py::handle name = PyUnicode_InternFromString(text); return name; }()

inline py::object attribute(py::handle owner, py::handle name) {
  PyObject* found = PyObject_GetAttr(owner.ptr(), name.ptr());
  if (!found) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(found);
}

// Each `convert` says whether `from` has the right type.
template <class T>
bool convert(py::handle from, T& to) {
  py::detail::make_caster<T> caster;
  if (!caster.load(from, std::is_floating_point_v<T>)) return false;
  to = py::detail::cast_op<T>(caster);
  return true;
}

// From a torch dtype.
inline bool convert(py::handle from, Dtype& to) {
  static const py::handle torch = py::module_::import("torch").release();
  static const py::handle known[] = {torch.attr("float32").ptr(), torch.attr("float16").ptr(),
                                     torch.attr("bfloat16").ptr(), torch.attr("float64").ptr()};
  for (int code = 0; code < 4; ++code)
    if (from.is(known[code])) return to = Dtype(code), true;
  return false;
}

// From None, or a contiguous array or tensor of T, which the caller keeps alive. A `void*` takes any dtype
// and any strides, or a bare address.
template <class T>
bool convert(py::handle from, T*& to) {
  const auto holds = []([[maybe_unused]] size_t item_bytes, [[maybe_unused]] bool is_floating) {
    if constexpr (std::is_void_v<T>) return true;
    else return item_bytes == sizeof(T) && is_floating == std::is_floating_point_v<T>;
  };
  const auto point_at = [&](void* address) { return to = static_cast<T*>(address), true; };
  if (from.is_none()) return point_at(nullptr);
  if (PyLong_CheckExact(from.ptr())) return std::is_void_v<T> && point_at(PyLong_AsVoidPtr(from.ptr()));
  if (PyObject_CheckBuffer(from.ptr())) {
    Py_buffer view;
    if (PyObject_GetBuffer(from.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return PyErr_Clear(), false;
    const bool suits = holds(view.itemsize, strpbrk(view.format, "efd")) && point_at(view.buf);
    PyBuffer_Release(&view);
    return suits;
  }
  if (!py::hasattr(from, DIMKRUM_NAME("data_ptr"))) return false;
  if (!std::is_void_v<T> && !(from.attr("is_contiguous")().cast<bool>() &&
                              holds(from.attr("itemsize").cast<size_t>(), from.attr("is_floating_point")().cast<bool>())))
    return false;
  return point_at(PyLong_AsVoidPtr(attribute(from, DIMKRUM_NAME("data_ptr"))().ptr()));
}

template <class T>
void read_field(py::handle owner, const char* owner_type, py::handle name, T& to) {
  const py::object from = attribute(owner, name);
  if (!convert(from, to))
    throw py::type_error(std::string(owner_type) + "." + name.cast<std::string>() + " must be " + py::type_id<T>() +
                         "; got " + py::repr(from).cast<std::string>());
}

}  // namespace dimkrum

template <class T>
struct pybind11::detail::type_caster<dimkrum::Buffer<T>> {
  PYBIND11_TYPE_CASTER(dimkrum::Buffer<T>, const_name("ndarray | Tensor | None"));
  bool load(handle source, bool) { return dimkrum::convert(source, value.values); }
};

// DIMKRUM_PASS_BY_NAME(Type, FIELD(a), FIELD(b)) lets any object with the attributes a and b stand for a Type.
// BASE(c, Base) fills Type's base class from the attribute c.
#define FIELD(name) dimkrum::read_field(source, type, DIMKRUM_NAME(#name), value.name)
#define BASE(name, Base) dimkrum::read_field(source, type, DIMKRUM_NAME(#name), static_cast<Base&>(value))
#define DIMKRUM_PASS_BY_NAME(Type, ...)             \
  template <>                                       \
  struct pybind11::detail::type_caster<Type> {      \
    PYBIND11_TYPE_CASTER(Type, const_name(#Type));  \
    bool load(handle source, bool) {                \
      namespace py = pybind11;                      \
      const char* type = #Type;                     \
      value = {};                                   \
      return __VA_ARGS__, true;                     \
    }                                               \
  }

DIMKRUM_PASS_BY_NAME(dimkrum::Block, FIELD(starts), FIELD(pointers), FIELD(uploaded), FIELD(num_segments),
                     FIELD(num_clients), FIELD(dtype), FIELD(start), FIELD(stop));
DIMKRUM_PASS_BY_NAME(dimkrum::CudaSettings, FIELD(overlap_stages), FIELD(early_chunks), FIELD(chunks_ahead),
                     FIELD(least_waves), FIELD(few_keys), FIELD(sum_threads));
DIMKRUM_PASS_BY_NAME(dimkrum::Context, FIELD(num_threads), FIELD(device), FIELD(stream), FIELD(settings));
