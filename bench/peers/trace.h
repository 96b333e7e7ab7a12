// Reads an RMM log into operations whose pointers are resolved to slots, so that a timed loop only calls the peer.
#pragma once
#include <cuda_runtime_api.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

[[noreturn]] inline void die(const std::string& why) {
  fprintf(stderr, "peers: %s\n", why.c_str());
  _exit(2);
}

struct Op {
  uint64_t size;
  uint32_t slot;    // where the pointer is kept; slots are reused, so the table stays small
  uint16_t stream;  // 0 is the default stream
  bool free;
  cudaStream_t handle() const { return cudaStream_t(uintptr_t(stream) << 8); }
};

struct Trace {
  std::vector<Op> ops, leftovers;  // leftovers frees what ops leaves live, oldest first
  size_t slots = 0, peakLive = 0;
};

// load skips failed allocations, empty ones, and frees of pointers that the trace never allocated.
inline Trace load(const std::string& path) {
  gzFile f = gzopen(path.c_str(), "r");
  if (!f) die("cannot open " + path);
  Trace t;
  std::unordered_map<uint64_t, size_t> live;  // pointer -> index of its allocation
  std::unordered_map<std::string, uint16_t> streams{{"0", 0}, {"0x0", 0}, {"(nil)", 0}};
  std::vector<uint32_t> spare;
  size_t bytes = 0, size;
  char line[512], action[32], pointer[32], stream[32];
  for (int n = 1; gzgets(f, line, sizeof line); n++) {
    auto where = [&] { return path + ":" + std::to_string(n); };
    if (!strncmp(line, "Thread,", 7) || line[0] == '\n') continue;
    if (sscanf(line, "%*[^,],%*[^,],%31[^,],%31[^,],%zu,%31[^,\r\n]", action, pointer, &size, stream) != 4)
      die(where() + ": want Thread,Time,Action,Pointer,Size,Stream");
    uint64_t p = strtoull(pointer, nullptr, 16);
    if (streams.size() > UINT16_MAX) die(where() + ": too many streams");
    uint16_t s = streams.emplace(stream, streams.size()).first->second;
    if (!strcmp(action, "allocate") && size > 0) {
      if (!live.emplace(p, t.ops.size()).second) die(where() + ": pointer is already live");
      if (spare.empty()) spare.push_back(t.slots++);
      t.ops.push_back({size, spare.back(), s, false});
      spare.pop_back();
      t.peakLive = std::max(t.peakLive, bytes += size);
    } else if (auto it = live.find(p); !strcmp(action, "free") && it != live.end()) {
      Op a = t.ops[it->second];
      t.ops.push_back({a.size, a.slot, s, true});
      spare.push_back(a.slot);
      bytes -= a.size;
      live.erase(it);
    }
  }
  if (gzclose(f) != Z_OK) die(path + " is cut short");
  if (t.ops.empty()) die(path + " has no allocations");
  std::vector<size_t> rest;
  for (auto& [p, i] : live) rest.push_back(i);
  std::sort(rest.begin(), rest.end());
  for (size_t i : rest) t.leftovers.push_back({t.ops[i].size, t.ops[i].slot, t.ops[i].stream, true});
  return t;
}
