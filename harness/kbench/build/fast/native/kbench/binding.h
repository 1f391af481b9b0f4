// The part of pybind11 that extensions use: m.def with docstrings, keywords, defaults, lambdas
// and overloads. Only `Thunk` is instantiated for each function, so it compiles in no time.
#pragma once

#include <kbench/casts.h>

namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace kbench __attribute__((visibility("hidden"))) {
namespace binding {

struct arg {
  const char* name;
  explicit arg(const char* keyword) : name(keyword) {}

  struct Defaulted {
    const char* name;
    PyObject* value;
  };
  template <class T>
  Defaulted operator=(const T& value) const {
    return {name, to_python(value)};
  }
};

struct none {};

// One overload. It lives as long as the process, as an extension does.
struct Function {
  // Sets `matched` if the arguments convert. Returns null if they do not, or on an error.
  using Call = PyObject* (*)(void* callable, PyObject* const* arguments, bool convert, bool& matched);
  static constexpr size_t kMostArguments = 128;

  Function(Call thunk, void* target, std::initializer_list<const char*> type_names)
      : call(thunk), callable(target), types(type_names) {}

  void annotate(const char* text) { doc = text; }
  void annotate(const arg& keyword) { keywords.push_back({keyword.name, nullptr}); }
  void annotate(const arg::Defaulted& keyword) { keywords.push_back(keyword); }

  bool bind(PyObject* const* given, size_t count, PyObject* names, PyObject** bound) const {
    Py_ssize_t named = names ? PyTuple_GET_SIZE(names) : 0, used = 0;
    if (count > types.size()) return false;
    for (size_t i = 0; i < types.size(); ++i) {
      bound[i] = i < count ? given[i] : keywords.empty() ? nullptr : keywords[i].value;
      for (Py_ssize_t k = 0; i >= count && !keywords.empty() && k < named; ++k) {
        if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, k), keywords[i].name)) continue;
        bound[i] = given[count + k];
        ++used;
      }
      if (!bound[i]) return false;
    }
    return used == named;
  }

  std::string signature() const {
    std::string text;
    for (size_t i = 0; i < types.size(); ++i) {
      text += i ? ", " : "";
      text += (keywords.empty() ? "arg" + std::to_string(i) : keywords[i].name) + ": " + types[i];
    }
    return "(" + text + ")";
  }

  Call call;
  void* callable;
  std::vector<const char*> types;
  std::vector<arg::Defaulted> keywords;
  std::string name, doc;
  PyMethodDef method{};
  Function* next = nullptr;
};

inline PyObject* mismatch(const Function* first, PyObject* const* given, size_t count, PyObject* names) {
  std::string text = first->name +
      "(): incompatible function arguments. The following argument types are supported:\n";
  int number = 0;
  for (const Function* function = first; function; function = function->next)
    text += "    " + std::to_string(++number) + ". " + function->signature() + "\n";
  text += "\nInvoked with: ";
  for (size_t i = 0; i < count + (names ? PyTuple_GET_SIZE(names) : 0); ++i) {
    text += i ? ", " : "";
    const char* keyword = i < count ? nullptr : PyUnicode_AsUTF8(PyTuple_GET_ITEM(names, i - count));
    text += (keyword ? keyword + std::string("=") : "") + Py_TYPE(given[i])->tp_name;
  }
  PyErr_SetString(PyExc_TypeError, text.c_str());
  return nullptr;
}

inline void raise_current_exception() {
  try {
    throw;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "Caught an unknown exception!");
  }
}

inline PyObject* dispatch(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* names) {
  auto* first = static_cast<const Function*>(PyCapsule_GetPointer(self, nullptr));
  PyObject* bound[Function::kMostArguments];
  try {
    // Among overloads, one that needs no conversion wins.
    for (int convert = !first->next; convert < 2; ++convert) {
      for (const Function* function = first; function; function = function->next) {
        if (!function->bind(given, count, names, bound)) continue;
        bool matched = false;
        PyObject* result = function->call(function->callable, bound, convert, matched);
        if (matched) return result;
      }
    }
    return mismatch(first, given, count, names);
  } catch (...) {
    raise_current_exception();
    return nullptr;
  }
}

template <size_t index, class T>
struct Slot {
  Cast<std::decay_t<T>> cast;
};

template <class Callable, class Indices, class Result, class... Argument>
struct Thunk;

template <class Callable, size_t... index, class Result, class... Argument>
struct Thunk<Callable, std::index_sequence<index...>, Result, Argument...> : Slot<index, Argument>... {
  static constexpr size_t arity = sizeof...(Argument);

  static Function* describe(Callable* callable) {
    return new Function(call, callable, {Cast<std::decay_t<Argument>>::name...});
  }

  static PyObject* call(void* target, PyObject* const* given, bool convert, bool& matched) {
    Thunk slots;
    matched = (slots.Slot<index, Argument>::cast.load(given[index], convert) && ...);
    if (!matched) return nullptr;
    Callable& callable = *static_cast<Callable*>(target);
    if constexpr (std::is_void_v<Result>) {
      callable(static_cast<Argument&&>(slots.Slot<index, Argument>::cast.value)...);
      return Py_NewRef(Py_None);
    } else {
      return to_python(callable(static_cast<Argument&&>(slots.Slot<index, Argument>::cast.value)...));
    }
  }
};

template <class Callable, class Result, class... Argument>
Thunk<Callable, std::index_sequence_for<Argument...>, Result, Argument...> thunk_for(
    Result (*)(Argument...));
template <class Callable, class Result, class... Argument>
auto thunk_for(Result (Callable::*)(Argument...) const)
    -> Thunk<Callable, std::index_sequence_for<Argument...>, Result, Argument...>;
template <class Callable>
auto thunk_for(const Callable&) -> decltype(thunk_for<Callable>(&Callable::operator()));

class module_ {
 public:
  explicit module_(PyObject* module) : module_object_(module) {}

  template <class Callable, class... Extra>
  module_& def(const char* name, Callable callable, const Extra&... extra) {
    using Bound = decltype(thunk_for<Callable>(callable));
    constexpr size_t keywords = (0 + ... + std::is_class_v<Extra>);
    static_assert(Bound::arity <= Function::kMostArguments);
    static_assert(keywords == 0 || keywords == Bound::arity);
    Function* function = Bound::describe(new Callable(callable));
    (function->annotate(extra), ...);
    add(name, function);
    return *this;
  }

  struct Doc {
    PyObject* module;
    void operator=(const char* text) const { PyModule_SetDocString(module, text); }
  };
  Doc doc() { return {module_object_}; }

 private:
  void add(const char* name, Function* function) {
    function->name = name;
    if (PyObject* earlier = PyDict_GetItemString(PyModule_GetDict(module_object_), name)) {
      auto* last = static_cast<Function*>(PyCapsule_GetPointer(PyCFunction_GetSelf(earlier), nullptr));
      if (!last) throw std::runtime_error("Cannot overload \"" + function->name + "\"");
      while (last->next) last = last->next;
      last->next = function;
      return;
    }
    function->method = {function->name.c_str(), (PyCFunction)(void (*)())dispatch,
                        METH_FASTCALL | METH_KEYWORDS, function->doc.c_str()};
    Owned self(PyCapsule_New(function, nullptr, nullptr));
    Owned owner(PyModule_GetNameObject(module_object_));
    Owned object(PyCFunction_NewEx(&function->method, self, owner));
    PyModule_AddObjectRef(module_object_, name, object);
  }

  PyObject* module_object_;
};
using module = module_;

inline PyObject* create_module(const char* name, void (*define)(module_&)) {
  auto* definition = new PyModuleDef{PyModuleDef_HEAD_INIT, name, nullptr, -1};
  PyObject* object = PyModule_Create(definition);
  if (!object) return nullptr;
  try {
    module_ definitions(object);
    define(definitions);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
  }
  if (PyErr_Occurred()) Py_CLEAR(object);
  return object;
}

}  // namespace binding

template <>
struct Cast<binding::none> {
  static PyObject* dump(binding::none) { return Py_NewRef(Py_None); }
};

}  // namespace kbench
