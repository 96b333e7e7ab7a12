#include <map>
#include <numeric>
#include <vector>

#include "scene.hpp"

SCENE(containers) {
  gpumr::pmr_resource resource(allocator, stream), twin(allocator, stream);
  std::pmr::map<int, std::pmr::vector<int>> rows(&resource);
  for (int i = 0; i < 10000; i++) rows[i % 10].push_back(i);
  CHECK(std::accumulate(rows[3].begin(), rows[3].end(), 0) == 4998000);

  for (std::size_t alignment : {1, 256, 1 << 16}) {
    void* empty = resource.allocate(0, alignment);
    CHECK(reinterpret_cast<std::uintptr_t>(empty) % alignment == 0);
    twin.deallocate(empty, 0, alignment);
  }
  CHECK(resource == twin);
  CHECK(resource != *std::pmr::new_delete_resource());
}

SCENE(one_vector) {
  gpumr::pmr_resource resource(allocator, stream);
  std::pmr::vector<char> bytes(1000, &resource);
}

SCENE(too_much) {
  gpumr::pmr_resource resource(allocator, stream);
  std::pmr::vector<char> bytes(100, 'x', &resource);
  try {
    bytes.resize(1 << 30);
  } catch (const gpumr::bad_alloc& e) {
    CHECK(e.status() == GPUMR_OUT_OF_MEMORY && bytes.size() == 100 && bytes[99] == 'x');
    throw;
  }
}

SCENE(per_thread_default) { CHECK(gpumr::detail::driver_handle(nullptr) == GPUMR_PER_THREAD_STREAM); }
