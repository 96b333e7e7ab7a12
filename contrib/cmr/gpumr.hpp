// A gpumr_allocator as a memory resource of the standard library, of Thrust and of RMM. It needs C++17 and RTTI. The
// last two are there if their headers are on the include path, unless GPUMR_NO_THRUST or GPUMR_NO_RMM is defined.
//
// A failed allocation throws a std::bad_alloc, whose text the Go side can turn back into its error. A failed free
// cannot throw: the block stays live, and the Go side reports it.
#ifndef GPUMR_HPP
#define GPUMR_HPP

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <utility>

#include "gpumr.h"

// The file that constructs a resource decides what stream 0 means to it. The two kinds of file get classes of their
// own, or the linker would pick one meaning for both.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(HIP_API_PER_THREAD_DEFAULT_STREAM)
#define GPUMR_STREAM_MODE per_thread_default_stream
#define GPUMR_STREAM_ZERO GPUMR_PER_THREAD_STREAM
#else
#define GPUMR_STREAM_MODE legacy_default_stream
#define GPUMR_STREAM_ZERO nullptr
#endif

namespace gpumr {

// What the resources for the standard library and Thrust throw.
class bad_alloc : public std::bad_alloc {
 public:
  bad_alloc(int status, const char* text) : status_(status), text_(text) {}

  const char* what() const noexcept override { return text_.what(); }

  // One of the statuses in gpumr.h, such as GPUMR_OUT_OF_MEMORY.
  int status() const noexcept { return status_; }

 private:
  int status_;
  std::runtime_error text_;  // Unlike a string, it can be copied without throwing.
};

inline namespace GPUMR_STREAM_MODE {
namespace detail {

inline gpumr_stream driver_handle(gpumr_stream stream) noexcept { return stream ? stream : GPUMR_STREAM_ZERO; }

// Callers of the standard interface take no null pointer, even for no bytes.
inline std::size_t at_least_one(std::size_t bytes) noexcept { return std::max<std::size_t>(bytes, 1); }

inline void* allocate(const gpumr_allocator& from, std::size_t bytes, std::size_t alignment, gpumr_stream stream) {
  void* block = nullptr;
  if (int status = from.allocate_aligned(from.ctx, &block, at_least_one(bytes), alignment, driver_handle(stream))) {
    throw bad_alloc(status, from.last_error());
  }
  return block;
}

inline void deallocate(const gpumr_allocator& from, void* block, std::size_t bytes, gpumr_stream stream) noexcept {
  from.deallocate(from.ctx, block, at_least_one(bytes), driver_handle(stream));
}

}  // namespace detail

// A resource for std::pmr containers, over memory that the CPU can touch. The CPU can use a new block at once. A free
// follows the work on the stream, so a container may go while its copy is still queued there.
class pmr_resource final : public std::pmr::memory_resource {
 public:
  explicit pmr_resource(const gpumr_allocator& allocator, gpumr_stream stream = nullptr)
      : allocator_(allocator), stream_(stream) {
    if (allocator.kind == GPUMR_DEVICE_MEMORY) {
      throw std::invalid_argument("gpumr: a std::pmr resource needs memory that the CPU can touch, not device memory");
    }
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return detail::allocate(allocator_, bytes, alignment, GPUMR_NO_STREAM);
  }

  void do_deallocate(void* block, std::size_t bytes, std::size_t) override {
    detail::deallocate(allocator_, block, bytes, stream_);
  }

  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override {
    auto* ours = dynamic_cast<const pmr_resource*>(&other);
    return ours && ours->allocator_.ctx == allocator_.ctx && ours->stream_ == stream_;
  }

  gpumr_allocator allocator_;
  gpumr_stream stream_;
};

}  // namespace GPUMR_STREAM_MODE
}  // namespace gpumr

#if !defined(GPUMR_NO_THRUST) && __has_include(<thrust/mr/memory_resource.h>)
#include <thrust/detail/raw_pointer_cast.h>
#include <thrust/mr/memory_resource.h>

namespace gpumr {
inline namespace GPUMR_STREAM_MODE {

// A resource for thrust::mr::allocator, which hands out a Pointer such as thrust::device_ptr<void>. Thrust names no
// stream when it allocates, so give this the one that its algorithms run on. The CPU can use a new block at once, if it
// can touch the memory at all.
template <typename Pointer = void*>
class thrust_resource final : public thrust::mr::memory_resource<Pointer> {
 public:
  explicit thrust_resource(const gpumr_allocator& allocator, gpumr_stream stream = nullptr)
      : allocator_(allocator), stream_(stream) {}

  Pointer do_allocate(std::size_t bytes, std::size_t alignment) override {
    gpumr_stream order = allocator_.kind == GPUMR_DEVICE_MEMORY ? stream_ : GPUMR_NO_STREAM;
    return Pointer(detail::allocate(allocator_, bytes, alignment, order));
  }

  void do_deallocate(Pointer block, std::size_t bytes, std::size_t) override {
    detail::deallocate(allocator_, thrust::raw_pointer_cast(block), bytes, stream_);
  }

 private:
  gpumr_allocator allocator_;
  gpumr_stream stream_;
};

}  // namespace GPUMR_STREAM_MODE
}  // namespace gpumr
#endif

#if !defined(GPUMR_NO_RMM) && __has_include(<rmm/mr/device/device_memory_resource.hpp>)
#include <rmm/detail/error.hpp>
#include <rmm/mr/device/device_memory_resource.hpp>

namespace gpumr {
inline namespace GPUMR_STREAM_MODE {

// A resource for RMM's containers and for rmm::mr::set_current_device_resource. It throws RMM's own kinds of
// std::bad_alloc, which RMM's adaptors and cuDF look for.
class rmm_resource final : public rmm::mr::device_memory_resource {
 public:
  explicit rmm_resource(const gpumr_allocator& allocator) : allocator_(allocator) {
    if (allocator.kind == GPUMR_HOST_MEMORY) {
      throw std::invalid_argument("gpumr: an RMM resource needs memory that a GPU can touch, not plain host memory");
    }
  }

  // This and the other two that lack the word "override" have gone from later releases of RMM.
  bool supports_streams() const noexcept { return true; }
  bool supports_get_mem_info() const noexcept { return false; }

 private:
  std::pair<std::size_t, std::size_t> do_get_mem_info(rmm::cuda_stream_view) const { return {0, 0}; }

  void* do_allocate(std::size_t bytes, rmm::cuda_stream_view stream) override {
    void* block = nullptr;
    switch (allocator_.allocate(allocator_.ctx, &block, bytes, detail::driver_handle(stream.value()))) {
      case GPUMR_OK:
        return block;
      case GPUMR_OUT_OF_MEMORY:
        throw rmm::out_of_memory(allocator_.last_error());
      default:
        throw rmm::bad_alloc(allocator_.last_error());
    }
  }

  void do_deallocate(void* block, std::size_t bytes, rmm::cuda_stream_view stream) noexcept override {
    allocator_.deallocate(allocator_.ctx, block, bytes, detail::driver_handle(stream.value()));
  }

  bool do_is_equal(const rmm::mr::device_memory_resource& other) const noexcept override {
    auto* ours = dynamic_cast<const rmm_resource*>(&other);
    return ours && ours->allocator_.ctx == allocator_.ctx;
  }

  gpumr_allocator allocator_;
};

}  // namespace GPUMR_STREAM_MODE
}  // namespace gpumr
#endif

#endif
