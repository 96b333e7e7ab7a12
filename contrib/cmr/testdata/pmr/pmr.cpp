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

gpumr_stream stream_of_a_free(void (*use)(const gpumr_allocator&));
void use_with_per_thread_streams(const gpumr_allocator& allocator);

SCENE(each_file_has_its_default_stream) {
  CHECK(stream_of_a_free(use_with_per_thread_streams) == GPUMR_PER_THREAD_STREAM);
  CHECK(stream_of_a_free([](const gpumr_allocator& spy) {
          int block;
          gpumr::pmr_resource(spy).deallocate(&block, 1);
        }) == nullptr);
}
