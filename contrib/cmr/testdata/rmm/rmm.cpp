#include <rmm/device_uvector.hpp>

#include "scene.hpp"

// The growth frees the old block while its copy is still queued, so a vector on another stream must not get it.
SCENE(vectors) {
  rmm::cuda_stream_view on(static_cast<cudaStream_t>(stream));
  gpumr::rmm_resource resource(allocator), twin(allocator);
  CHECK(resource.is_equal(twin));
  auto* before = rmm::mr::set_current_device_resource(&resource);
  {
    rmm::device_uvector<int> values(1000, on), none(0, on);
    values.set_element(999, 42, on);
    values.resize(100000, on);
    rmm::device_uvector<int> other(1000, rmm::cuda_stream_default);
    other.set_element_to_zero_async(999, rmm::cuda_stream_default);
    CHECK(other.element(999, rmm::cuda_stream_default) == 0 && values.element(999, on) == 42);
  }
  rmm::mr::set_current_device_resource(before);
}

SCENE(too_much) {
  gpumr::rmm_resource resource(allocator);
  try {
    rmm::device_uvector<char> bytes(1 << 30, static_cast<cudaStream_t>(stream), &resource);
  } catch (const rmm::out_of_memory&) {
    throw;
  } catch (const std::bad_alloc&) {
    CHECK(!"RMM's adaptors would not know this for a refusal");
  }
}
