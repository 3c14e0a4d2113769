// The strongest GPU rival: CUB's DeviceTopK, with |a - b| fused in through an iterator.
// Its headers come with nvidia-cuda-cccl 13.3 or later.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/device/device_topk.cuh>
#include <cuda/iterator>

template <class Stored, class Work>
struct Gap {
  const Stored *a, *b;
  __host__ __device__ Work operator()(int column) const { return fabs(Work(a[column]) - Work(b[column])); }
};

template <class Stored, class Work>
int largest_gaps(void* scratch, size_t* bytes, const void* a, const void* b, void* top, int d, int k, cudaStream_t stream) {
  namespace ex = cuda::execution;
  const auto any_order = ex::require(ex::determinism::not_guaranteed, ex::output_ordering::unsorted);
  const Gap<Stored, Work> gap{static_cast<const Stored*>(a), static_cast<const Stored*>(b)};
  return cub::DeviceTopK::MaxKeys(scratch, *bytes, cuda::make_transform_iterator(cuda::counting_iterator<int>{0}, gap),
                                  static_cast<Work*>(top), d, k, cuda::std::execution::env{cuda::stream_ref{stream}, any_order});
}

// `dtype` is a position in dimkrum.ops.layout.FLOAT_DTYPES. A null `scratch` only asks for its size.
extern "C" int cub_topk(int dtype, void* scratch, size_t* bytes, const void* a, const void* b, void* top, int d, int k,
                        cudaStream_t stream) {
  const auto run = dtype == 0   ? largest_gaps<float, float>
                   : dtype == 1 ? largest_gaps<__half, float>
                   : dtype == 2 ? largest_gaps<__nv_bfloat16, float>
                                : largest_gaps<double, double>;
  return run(scratch, bytes, a, b, top, d, k, stream);
}
