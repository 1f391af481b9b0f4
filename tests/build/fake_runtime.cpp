// Takes the place of libcudart, and prints what a card would be asked to do.
// Every kernel that it is shown takes two ints first.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <map>

static std::map<const void*, const char*> names;

extern "C" {
void** __cudaRegisterFatBinary(const void* wrapper) {
  const unsigned* data = static_cast<const unsigned* const*>(wrapper)[1];
  printf("image %x %x\n", *static_cast<const unsigned*>(wrapper), *data);
  return new void*;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const void* stub, const char*, const char* name) {
  names[stub] = name;
}
void __cudaRegisterVar(void**, const void* shadow, const char*, const char* name, int, size_t size,
                       int constant) {
  names[shadow] = name;
  printf("variable %s %zu %d\n", name, size, constant);
}
cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  printf("launch %s %u,%u %u %zu %zu: %d %d\n", names.at(stub), grid.x, grid.y, block.x, shared,
         size_t(stream), *static_cast<int*>(arguments[0]), *static_cast<int*>(arguments[1]));
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute, int value) {
  printf("attribute %s %d\n", names.at(stub), value);
  return cudaSuccess;
}
cudaError_t cudaMemcpyToSymbol(const void* shadow, const void*, size_t size, size_t, cudaMemcpyKind) {
  printf("copy %s %zu\n", names.at(shadow), size);
  return cudaSuccess;
}

static struct { dim3 grid, block; size_t shared; void* stream; } pending;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pending = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream;
  return cudaSuccess;
}
}
