// Values between Python and C++. Each conversion accepts and refuses what pybind11's does.
// A type with no Cast here fails to compile, which sends the source to pybind11 itself.
#pragma once

#include <Python.h>
#include <kbench/tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

// Exported by libtorch_python, whose headers would bring all of pybind11 with them.
PyObject* THPVariable_Wrap(const at::TensorBase&);
bool kbench_load_tensor(at::Tensor*, PyObject*, bool) asm(
    "_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb");

namespace kbench __attribute__((visibility("hidden"))) {

class Owned {
 public:
  explicit Owned(PyObject* object) : object_(object) {}
  Owned(const Owned&) = delete;
  ~Owned() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }

 private:
  PyObject* object_;
};

inline bool refuse() {
  PyErr_Clear();
  return false;
}

// The object as an int, or null. `convert` is off while overloads look for an exact match.
inline PyObject* as_integer(PyObject* object, bool convert) {
  if (PyFloat_Check(object)) return nullptr;
  if (PyObject* index = PyNumber_Index(object)) return index;
  PyErr_Clear();
  return convert && PyNumber_Check(object) ? PyNumber_Long(object) : nullptr;
}

inline bool load_signed(PyObject* object, bool convert, long long& value) {
  Owned integer(as_integer(object, convert));
  if (integer) value = PyLong_AsLongLong(integer);
  return (integer && !PyErr_Occurred()) || refuse();
}

inline bool load_unsigned(PyObject* object, bool convert, unsigned long long& value) {
  Owned integer(as_integer(object, convert));
  if (integer) value = PyLong_AsUnsignedLongLong(integer);
  return (integer && !PyErr_Occurred()) || refuse();
}

inline bool load_double(PyObject* object, bool convert, double& value) {
  if (!convert && !PyFloat_Check(object)) return false;
  value = PyFloat_AsDouble(object);
  return !PyErr_Occurred() || refuse();
}

// The items as a list or tuple, or null.
inline PyObject* as_items(PyObject* object) {
  if (PyUnicode_Check(object) || PyBytes_Check(object)) return nullptr;
  bool accepted = PySequence_Check(object) || PyGen_Check(object) || PyAnySet_Check(object);
  for (const char* name : {"dict_keys", "dict_values", "dict_items", "map", "zip"})
    accepted = accepted || !strcmp(Py_TYPE(object)->tp_name, name);
  return accepted ? PySequence_Fast(object, "") : nullptr;
}

// Takes over the items, of which any may be null after an error.
inline PyObject* tuple_of(std::initializer_list<PyObject*> items) {
  PyObject* tuple = PyTuple_New(items.size());
  Py_ssize_t index = 0;
  for (PyObject* item : items) {
    if (!item) Py_CLEAR(tuple);
    if (tuple) PyTuple_SET_ITEM(tuple, index++, item);
    else Py_XDECREF(item);
  }
  return tuple;
}

template <class T, class = void>
struct Cast;

template <class T>
PyObject* to_python(const T& value) {
  return Cast<T>::dump(value);
}

template <>
struct Cast<at::Tensor> {
  static constexpr const char* name = "torch.Tensor";
  at::Tensor value;
  Cast() {}
  ~Cast() {}
  bool load(PyObject* object, bool convert) { return kbench_load_tensor(&value, object, convert); }
  static PyObject* dump(const at::Tensor& tensor) { return THPVariable_Wrap(tensor); }
};

template <class T>
constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool> &&
                            !std::is_same_v<T, char> && sizeof(T) <= sizeof(long long);

template <class T>
struct Cast<T, std::enable_if_t<is_integer<T>>> {
  static constexpr const char* name = "int";
  T value;
  bool load(PyObject* object, bool convert) {
    std::conditional_t<std::is_signed_v<T>, long long, unsigned long long> wide = 0;
    bool loaded;
    if constexpr (std::is_signed_v<T>) loaded = load_signed(object, convert, wide);
    else loaded = load_unsigned(object, convert, wide);
    value = static_cast<T>(wide);
    return loaded && value == wide;
  }
  static PyObject* dump(T number) {
    if constexpr (std::is_signed_v<T>) return PyLong_FromLongLong(number);
    else return PyLong_FromUnsignedLongLong(number);
  }
};

template <class T>
struct Cast<T, std::enable_if_t<std::is_floating_point_v<T>>> {
  static constexpr const char* name = "float";
  T value;
  bool load(PyObject* object, bool convert) {
    double wide = 0;
    bool loaded = load_double(object, convert, wide);
    value = static_cast<T>(wide);
    return loaded;
  }
  static PyObject* dump(T number) { return PyFloat_FromDouble(number); }
};

template <>
struct Cast<bool> {
  static constexpr const char* name = "bool";
  bool value;
  bool load(PyObject* object, bool convert) {
    PyTypeObject* type = Py_TYPE(object);
    if (!convert && !PyBool_Check(object) && strncmp(type->tp_name, "numpy.bool", 10)) return false;
    if (!type->tp_as_number || !type->tp_as_number->nb_bool) return false;
    int truth = type->tp_as_number->nb_bool(object);
    value = truth > 0;
    return truth >= 0 || refuse();
  }
  static PyObject* dump(bool truth) { return PyBool_FromLong(truth); }
};

template <>
struct Cast<std::string> {
  static constexpr const char* name = "str";
  std::string value;
  bool load(PyObject* object, bool) {
    Owned bytes(PyUnicode_Check(object) ? PyUnicode_AsUTF8String(object)
                : PyBytes_Check(object) || PyByteArray_Check(object) ? PyBytes_FromObject(object)
                                                                     : nullptr);
    if (!bytes) return refuse();
    value.assign(PyBytes_AsString(bytes), PyBytes_Size(bytes));
    return true;
  }
  static PyObject* dump(const std::string& text) {
    return PyUnicode_FromStringAndSize(text.data(), text.size());
  }
};

template <>
struct Cast<const char*> {
  static PyObject* dump(const char* text) {
    return text ? PyUnicode_FromString(text) : Py_NewRef(Py_None);
  }
};

template <size_t size>
struct Cast<char[size]> : Cast<const char*> {};

template <>
struct Cast<std::nullopt_t> {
  static PyObject* dump(std::nullopt_t) { return Py_NewRef(Py_None); }
};

template <class T>
struct Cast<std::optional<T>> {
  static_assert(std::is_same_v<decltype(Cast<T>::value), T>, "a view would outlive its storage");
  static constexpr const char* name = "optional";
  std::optional<T> value;
  bool load(PyObject* object, bool convert) {
    if (object == Py_None) return true;
    Cast<T> inner;
    if (!inner.load(object, convert)) return false;
    value = std::move(inner.value);
    return true;
  }
  static PyObject* dump(const std::optional<T>& maybe) {
    return maybe ? to_python(*maybe) : Py_NewRef(Py_None);
  }
};

template <class T>
struct Cast<std::vector<T>> {
  static_assert(std::is_same_v<decltype(Cast<T>::value), T>, "a view would outlive its storage");
  static constexpr const char* name = "list";
  std::vector<T> value;
  bool load(PyObject* object, bool convert) {
    Owned items(as_items(object));
    if (!items) return refuse();
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.get()); ++i) {
      Cast<T> item;
      if (!item.load(PySequence_Fast_GET_ITEM(items.get(), i), convert)) return false;
      value.push_back(std::move(item.value));
    }
    return true;
  }
  static PyObject* dump(const std::vector<T>& items) {
    PyObject* list = PyList_New(0);
    for (size_t i = 0; list && i < items.size(); ++i) {
      Owned item(to_python<T>(items[i]));
      if (!item || PyList_Append(list, item)) Py_CLEAR(list);
    }
    return list;
  }
};

template <>
struct Cast<at::IntArrayRef> {
  static constexpr const char* name = "tuple[int, ...]";
  std::vector<int64_t> value;
  bool load(PyObject* object, bool) {
    if (!PyTuple_Check(object) && !PyList_Check(object)) return false;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      PyObject* item = PySequence_Fast_GET_ITEM(object, i);
      long long number = 0;
      if (!PyLong_Check(item) && !Cast<at::Tensor>().load(item, true)) return false;
      if (!load_signed(item, true, number)) return false;
      value.push_back(number);
    }
    return true;
  }
};

template <class Tuple, class... T>
struct TupleCast {
  static constexpr const char* name = "tuple";
  Tuple value;
  bool load(PyObject* object, bool convert) {
    Owned items(PySequence_Check(object) ? PySequence_Fast(object, "") : nullptr);
    if (!items || PySequence_Fast_GET_SIZE(items.get()) != sizeof...(T)) return refuse();
    PyObject** next = PySequence_Fast_ITEMS(items.get());
    return std::apply([&](T&... part) { return (take(*next++, convert, part) && ...); }, value);
  }
  static PyObject* dump(const Tuple& tuple) {
    return std::apply([](const T&... part) { return tuple_of({to_python(part)...}); }, tuple);
  }

 private:
  template <class Part>
  static bool take(PyObject* object, bool convert, Part& part) {
    static_assert(std::is_same_v<decltype(Cast<Part>::value), Part>);
    Cast<Part> cast;
    if (!cast.load(object, convert)) return false;
    part = std::move(cast.value);
    return true;
  }
};

template <class... T>
struct Cast<std::tuple<T...>> : TupleCast<std::tuple<T...>, T...> {};

template <class First, class Second>
struct Cast<std::pair<First, Second>> : TupleCast<std::pair<First, Second>, First, Second> {};

}  // namespace kbench
