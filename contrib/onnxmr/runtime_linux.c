// The runtime's functions are looked up, since the binding loads it when the program says so.
//
// So are those of C++. Were this package C++, the program would load the system's libstdc++ at its start, and a runtime
// that brings a newer one, as conda-forge's does, could then not be loaded.
#include <dlfcn.h>

#include "glue_linux.h"

// Returns a function of a library that the process has loaded, or NULL. The library then stays loaded for good.
static void *loaded_function(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : NULL;
}

bool gpumr_find_runtime(gpumr_runtime *runtime) {
  const struct runtime_api_base *(*get_api_base)(void) = loaded_function("libonnxruntime.so.1", "OrtGetApiBase");
  *runtime = (gpumr_runtime){
      .api = get_api_base ? get_api_base()->get_api(RUNTIME_API_VERSION) : NULL,
      .throw_runtime_error = loaded_function("libstdc++.so.6", "_ZSt21__throw_runtime_errorPKc"),
      .enclosing_function = loaded_function("libgcc_s.so.1", "_Unwind_FindEnclosingFunction"),
  };
  return runtime->api && runtime->throw_runtime_error && runtime->enclosing_function;
}
