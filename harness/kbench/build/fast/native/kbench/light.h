// Stands in for <torch/extension.h>: torch's own tensor class, the commonest operators and a
// binding. A source that needs more either gets the header it names, or fails to compile against
// this one and is compiled again against the real thing.
#pragma once

#include <kbench/binding.h>
#include <kbench/tensor.h>

namespace pybind11 {
using namespace kbench::binding;
}
namespace py = pybind11;

namespace torch {
// Every function that kbench::binding calls has its exceptions translated already.
template <class Function>
std::decay_t<Function> wrap_pybind_function(Function&& function) {
  return function;
}
}  // namespace torch

#define KBENCH_MODULE(name, variable)                                   \
  static void kbench_define(::kbench::binding::module_&);               \
  extern "C" __attribute__((visibility("default"))) PyObject* PyInit_##name() { \
    return ::kbench::binding::create_module(#name, kbench_define);      \
  }                                                                     \
  void kbench_define(::kbench::binding::module_& variable)
#define PYBIND11_MODULE(name, variable) KBENCH_MODULE(name, variable)
