// What nvcc would add to the host half of a .cu file: launches, the registration of the device
// code with the CUDA runtime, and the arithmetic that CUDA declares for host code.
#pragma once
#pragma GCC system_header

#include <channel_descriptor.h>
#include <cuda_runtime_api.h>
#include <driver_functions.h>
#include <library_types.h>
#include <math.h>
#include <stdlib.h>
#include <vector_functions.h>

#include <utility>

// cuda_runtime.h shows its overloads for kernels and symbols, such as cudaMemcpyToSymbol(T&), only
// to nvcc. Without them a call could quietly mean something else. So it is read as nvcc reads it,
// after the headers above and without those that declare device functions.
#ifdef __CUDA_RUNTIME_H__
#error "kbench: cuda_runtime.h was read too early"
#endif
#define __COMMON_FUNCTIONS_H__
#define __DEVICE_FUNCTIONS_H__
#define __DEVICE_LAUNCH_PARAMETERS_H__
#define __CUDACC__
#include <cuda_runtime.h>
#undef __CUDACC__

#undef __launch_bounds__
#undef __cluster_dims__
#undef __maxnreg__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __grid_constant__

// The runtime's interface to generated code, as in the toolkit's crt/host_runtime.h.
extern "C" {
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t = 0, CUstream_st* = nullptr);
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*);
void** __cudaRegisterFatBinary(const void*);
void __cudaRegisterFatBinaryEnd(void**);
void __cudaUnregisterFatBinary(void**);
void __cudaRegisterFunction(void**, const void*, const char*, const char*, int, uint3*, uint3*,
                            dim3*, dim3*, int*);
void __cudaRegisterVar(void**, const void*, const char*, const char*, int, size_t, int, int);
}

namespace kbench __attribute__((visibility("hidden"))) {

// The tables are written in assembly by registry.py, and each ends with a null name.
struct KernelEntry {
  const char* name;
  const void* stub;
  const void** self;  // a static variable of the stub, which cannot name its own address
};

struct Variable {
  const void* address;
  size_t size;
  bool constant;
};

struct VariableEntry {
  const char* name;
  const Variable* variable;
};

struct Image {
  const void* fatbin;
  const KernelEntry* kernels;
  const VariableEntry* variables;
};

class Registration {
 public:
  explicit Registration(const Image& image) : handle_(__cudaRegisterFatBinary(image.fatbin)) {
    for (const KernelEntry* kernel = image.kernels; kernel->name; ++kernel) {
      *kernel->self = kernel->stub;
      __cudaRegisterFunction(handle_, kernel->stub, kernel->name, kernel->name, -1, nullptr,
                             nullptr, nullptr, nullptr, nullptr);
    }
    for (const VariableEntry* entry = image.variables; entry->name; ++entry) {
      const Variable& variable = *entry->variable;
      __cudaRegisterVar(handle_, variable.address, entry->name, entry->name, 0, variable.size,
                        variable.constant, 0);
    }
    __cudaRegisterFatBinaryEnd(handle_);
  }
  ~Registration() { __cudaUnregisterFatBinary(handle_); }

 private:
  void** handle_;
};

inline void launch(const void* const& stub, void** arguments) {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
  if (__cudaPopCallConfiguration(&grid, &block, &shared, &stream) == cudaSuccess)
    cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

}  // namespace kbench

extern "C" __attribute__((visibility("hidden"))) const kbench::Image kbench_image;
static kbench::Registration kbench_registration(kbench_image);

// Exactly CUDA's overloads, so that a call is ambiguous here just when it is under nvcc.
#define KBENCH_ORDERED(Result, A, B)                                                    \
  static inline Result min(A a, B b) { return (Result)a < (Result)b ? (Result)a : (Result)b; } \
  static inline Result max(A a, B b) { return (Result)a > (Result)b ? (Result)a : (Result)b; }
#define KBENCH_INTEGERS(T)                           \
  KBENCH_ORDERED(T, T, T)                            \
  KBENCH_ORDERED(unsigned T, unsigned T, unsigned T) \
  KBENCH_ORDERED(unsigned T, T, unsigned T)          \
  KBENCH_ORDERED(unsigned T, unsigned T, T)
#define KBENCH_FLOATS(Result, A, B)                                          \
  static inline Result min(A a, B b) { return fmin((Result)a, (Result)b); } \
  static inline Result max(A a, B b) { return fmax((Result)a, (Result)b); }
KBENCH_INTEGERS(int)
KBENCH_INTEGERS(long)
KBENCH_INTEGERS(long long)
KBENCH_FLOATS(float, float, float)
KBENCH_FLOATS(double, double, double)
KBENCH_FLOATS(double, float, double)
KBENCH_FLOATS(double, double, float)

// glibc has had these since 2.42.
#if !__GLIBC_PREREQ(2, 42)
static inline double rsqrt(double x) { return 1.0 / sqrt(x); }
static inline float rsqrtf(float x) { return float(rsqrt(double(x))); }
#endif
static inline float rsqrt(float x) { return rsqrtf(x); }
