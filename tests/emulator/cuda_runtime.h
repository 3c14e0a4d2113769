// As much of CUDA as the kernels use, on the emulator.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "emulator.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

using emulator::blockDim;
using emulator::blockIdx;
using emulator::threadIdx;

// The runtime. An error is its own message.

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor, cudaDevAttrMultiProcessorCount };
enum { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaFuncAttributes { int ptxVersion = 75; };
struct cudaLaunchAttribute {
  int id;
  struct { int programmaticStreamSerializationAllowed; } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return device ? "invalid device ordinal" : cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {7, 5, emulator::kMultiprocessors};
  return *value = values[attribute], cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) { return *attributes = {}, cudaSuccess; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's arguments are limited to 4 KiB");
  const std::tuple<Parameters...> converted(arguments...);
  return emulator::launch(config->gridDim, config->blockDim.x, [&] { std::apply(kernel, converted); });
}

// Barriers, votes and shuffles. All lanes must take part.

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line); }
inline void __syncwarp(int line = __builtin_LINE()) { emulator::sync_warp(line); }

__attribute__((no_sanitize("thread"))) inline unsigned __ballot_sync(unsigned, bool vote, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::exchange(vote, line);
  unsigned lanes = 0;
  for (int lane = 0; lane < emulator::kWarp; ++lane) lanes |= unsigned(votes[lane]) << lane;
  return lanes;
}
inline bool __any_sync(unsigned lanes, bool vote, int line = __builtin_LINE()) { return __ballot_sync(lanes, vote, line); }

template <class T>
__attribute__((no_sanitize("thread"))) T __shfl_sync(unsigned, T value, int lane, int line = __builtin_LINE()) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  memcpy(&value, emulator::exchange(word, line) + lane, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask, int line = __builtin_LINE()) {
  return __shfl_sync(lanes, value, (threadIdx.x % emulator::kWarp) ^ mask, line);
}
template <class T>
T __shfl_up_sync(unsigned lanes, T value, int distance, int line = __builtin_LINE()) {
  const int lane = threadIdx.x % emulator::kWarp;
  return __shfl_sync(lanes, value, lane >= distance ? lane - distance : lane, line);
}

// Loads and atomics

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

template <class T>
T __ldg(const T* from) { return emulator::note_access(from, sizeof *from, emulator::kRead), *from; }
template <class T>
T __ldcg(const T* from) { return __ldg(from); }

namespace emulator {
template <class T>
__attribute__((no_sanitize("thread"), noinline)) T atomically(T* place, T operand, T (*combine)(T, T)) {
  note_access(place, sizeof *place, kAtomic);
  const T earlier = *place;
  *place = combine(earlier, operand);
  return earlier;
}
}  // namespace emulator

template <class T, class U>
T atomicAdd(T* place, U value) { return emulator::atomically<T>(place, value, [](T a, T b) -> T { return a + b; }); }
template <class T, class U>
T atomicOr(T* place, U value) { return emulator::atomically<T>(place, value, [](T a, T b) -> T { return a | b; }); }
template <class T, class U>
T atomicMax(T* place, U value) { return emulator::atomically<T>(place, value, [](T a, T b) { return a > b ? a : b; }); }

// Arithmetic

using std::fabs;
template <class A, class B>
auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B>
auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clzll(int64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = std::sin(M_PI * x), *cosine = std::cos(M_PI * x); }
