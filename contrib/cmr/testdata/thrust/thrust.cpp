// Thrust with its device system on the host, which needs no CUDA compiler.
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/host_vector.h>
#include <thrust/mr/allocator.h>
#include <thrust/sort.h>

#include "scene.hpp"

using host_resource = gpumr::thrust_resource<>;
using host_allocator = thrust::mr::allocator<int, host_resource>;
using device_resource = gpumr::thrust_resource<thrust::device_ptr<void>>;
using device_allocator = thrust::mr::allocator<int, device_resource>;

constexpr int kLength = 100000;

SCENE(sort_vectors) {
  host_resource resource(allocator, stream);
  thrust::host_vector<int, host_allocator> keys(kLength, host_allocator(&resource));
  for (int i = 0; i < kLength; i++) keys[i] = int(i * 7919L % kLength);
  thrust::sort(thrust::host(&resource), keys.begin(), keys.end());  // Its scratch comes from the resource too.
  for (int i = 0; i < kLength; i++) CHECK(keys[i] == i);

  device_resource tagged(allocator, stream);
  thrust::device_vector<int, device_allocator> copy(keys.rbegin(), keys.rend(), device_allocator(&tagged));
  CHECK(copy[0] == kLength - 1);
}
