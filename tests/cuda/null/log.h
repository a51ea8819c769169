// The log that all parts of the stand-in write to: one call a line, with tabs between its fields.
#pragma once
#include <cstddef>
#include <string>

// The fields are those of `Call` in calls.py.
void note(const char* kind, const std::string& name, const void* stream = nullptr, const std::string& on = "",
          size_t bytes = 0);

// A new value for a stream, an event, a graph or any other opaque handle.
void* new_handle();

template <class Handle>
int give_handle(Handle* handle) {
  *handle = static_cast<Handle>(new_handle());
  return 0;
}

inline std::string text_of(const void* handle) { return std::to_string(reinterpret_cast<size_t>(handle)); }
