#include <cuda_runtime.h>

#include "../arguments.h"

#define ACTNN_TEXT(x) #x
#define ACTNN_VALUE_TEXT(x) ACTNN_TEXT(x)

int actnn_abi_version(void) { return ACTNN_ABI_VERSION; }

const char* actnn_target(void) {
  return "CUDA " ACTNN_VALUE_TEXT(__CUDACC_VER_MAJOR__) "." ACTNN_VALUE_TEXT(__CUDACC_VER_MINOR__);
}

const char* actnn_error_text(int status) {
  return status < 0 ? argument_error_text(status) : cudaGetErrorString(cudaError_t(status));
}
