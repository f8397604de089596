/* The one function that a stock TVM RPC server is asked to load: it runs a shell command and returns its status.
 * Code under test so gets a process of its own, and cannot take the server down. */
#include <stdlib.h>
#include <sys/wait.h>
#include <tvm/ffi/c_api.h>

int __tvm_ffi_shell(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  const char *command = NULL;
  (void)self;
  if (count == 1 && arguments->type_index == kTVMFFIRawStr) command = arguments->v_c_str;
  if (count == 1 && arguments->type_index == kTVMFFIStr) command = ((const TVMFFIByteArray *)(arguments->v_obj + 1))->data;
  int status = command ? system(command) : -1;
  result->type_index = kTVMFFIInt;
  result->v_int64 = status == -1 ? 1 : WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return 0;
}
