// Where and how a kernel runs. dimkrum/ops/context.py fills these, and explains each setting.
#pragma once

#include <cstdint>

namespace dimkrum {

struct CudaSettings {
  bool overlap_stages;
  int early_chunks, chunks_ahead, least_waves, few_keys, sum_threads;
};

struct Context {
  int64_t num_threads;  // for the CPU; the rest is for CUDA
  int device;
  void* stream;
  CudaSettings settings;
};

}  // namespace dimkrum
