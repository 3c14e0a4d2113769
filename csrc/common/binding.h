// Passes plain structs from Python as tuples of ints. Only bindings.cpp files include this.
#pragma once

#include <pybind11/pybind11.h>

#include "common/block.h"

namespace dimkrum {

// Casts a tuple with one int for each field of T. Every field must be 64 bits wide.
template <class T>
struct WordsCaster {
  PYBIND11_TYPE_CASTER(T, pybind11::detail::const_name("tuple[int, ...]"));

  bool load(pybind11::handle source, bool) {
    constexpr Py_ssize_t kWords = sizeof(T) / 8;
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != kWords) return false;
    uint64_t words[kWords];
    for (Py_ssize_t i = 0; i < kWords; ++i) words[i] = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(source.ptr(), i));
    if (PyErr_Occurred()) throw pybind11::error_already_set();
    value = bit_cast<T>(words);
    return true;
  }
};

using ReleaseGil = pybind11::call_guard<pybind11::gil_scoped_release>;

}  // namespace dimkrum

#define DIMKRUM_PASS_AS_WORDS(Type) \
  template <>                       \
  struct pybind11::detail::type_caster<Type> : dimkrum::WordsCaster<Type> {}

DIMKRUM_PASS_AS_WORDS(dimkrum::Block);
