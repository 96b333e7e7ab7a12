// A file that is compiled with per-thread default streams, in a program whose other file is not.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "gpumr.hpp"

void use_with_per_thread_streams(const gpumr_allocator& allocator) {
  int block;
  gpumr::pmr_resource(allocator).deallocate(&block, 1);
}

// Gives use an allocator that only takes note of its frees.
gpumr_stream stream_of_a_free(void (*use)(const gpumr_allocator&)) {
  gpumr_stream seen = GPUMR_NO_STREAM;
  gpumr_allocator spy{};
  spy.ctx = &seen;
  spy.deallocate = [](void* ctx, void*, size_t, gpumr_stream stream) {
    *static_cast<gpumr_stream*>(ctx) = stream;
    return 0;
  };
  use(spy);
  return seen;
}
