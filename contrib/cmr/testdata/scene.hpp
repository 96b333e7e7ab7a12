// Each C++ test is a scene, which returns an empty text if all went well.
#include <cstdint>
#include <stdexcept>
#include <string>

#include "gpumr.hpp"

#define CHECK(condition) \
  if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

#define SCENE(name)                                                                    \
  static void play_##name(const gpumr_allocator&, gpumr_stream);                       \
  extern "C" const char* name(const gpumr_allocator* allocator, gpumr_stream stream) { \
    static std::string failure;                                                        \
    try {                                                                              \
      play_##name(*allocator, stream);                                                 \
      failure.clear();                                                                 \
    } catch (const std::bad_alloc& e) {                                                \
      failure = std::string("bad_alloc: ") + e.what();                                 \
    } catch (const std::exception& e) {                                                \
      failure = e.what();                                                              \
    }                                                                                  \
    return failure.c_str();                                                            \
  }                                                                                    \
  static void play_##name([[maybe_unused]] const gpumr_allocator& allocator, [[maybe_unused]] gpumr_stream stream)
