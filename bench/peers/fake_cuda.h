// What the harness sees of the fake CUDA library.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace fake {
using Calls = std::map<std::string, uint64_t>;  // by function name

extern size_t capacity;  // device bytes; set it before the first call
extern size_t peak;      // the most device bytes ever held at once
Calls& calls();          // the calls so far
}  // namespace fake
