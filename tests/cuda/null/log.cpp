#include "log.h"

#include <atomic>
#include <cstdio>

static std::atomic<int> log_descriptor{-1};

// Each line is written at once, so the log is whole even if it runs until the process ends.
extern "C" void null_log_to(int descriptor) { log_descriptor = descriptor; }

void note(const char* kind, const std::string& name, const void* stream, const std::string& on, size_t bytes) {
  if (int to = log_descriptor; to >= 0)
    dprintf(to, "%s\t%s\t%zu\t%s\t%zu\n", kind, name.c_str(), reinterpret_cast<size_t>(stream), on.c_str(), bytes);
}

void* new_handle() {
  static std::atomic<size_t> count{256};
  return reinterpret_cast<void*>(16 * ++count);
}
